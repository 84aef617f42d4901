"""Who may call, and how much."""

from tokenway.gateway.edge.access.keys import Keyring, new_key, presented_key, require_admin
from tokenway.gateway.edge.access.limiter import Grant, Limiter, valkey_ledger
from tokenway.gateway.edge.access.memory import Holding, MemoryAccounts
from tokenway.gateway.edge.access.origins import OriginCheck

__all__ = [
    "Grant",
    "Holding",
    "Keyring",
    "Limiter",
    "MemoryAccounts",
    "OriginCheck",
    "new_key",
    "presented_key",
    "require_admin",
    "valkey_ledger",
]
