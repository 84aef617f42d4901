"""Who is calling, what they may use, and what they have used. It knows no HTTP: that is one door onto it."""

from tokenway.gateway.access.access import Access
from tokenway.gateway.access.caller import Caller
from tokenway.gateway.access.identity import Identity
from tokenway.gateway.access.key_use import KeyUse
from tokenway.gateway.access.keys import Keyring, new_key
from tokenway.gateway.access.limiter import Allowance, Limiter, LimitReachedError, valkey_ledger
from tokenway.gateway.access.memory import MemoryAccounts, MemoryCharge
from tokenway.gateway.access.settings import IssuerSettings, KeySettings, TeamSettings
from tokenway.gateway.access.visit import Visit

__all__ = [
    "Access",
    "Allowance",
    "Caller",
    "Identity",
    "IssuerSettings",
    "KeySettings",
    "KeyUse",
    "Keyring",
    "LimitReachedError",
    "Limiter",
    "MemoryAccounts",
    "MemoryCharge",
    "TeamSettings",
    "Visit",
    "new_key",
    "valkey_ledger",
]
