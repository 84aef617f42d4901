"""Who may call, and how much."""

from tokenway.gateway.edge.access.keys import Keyring, new_key
from tokenway.gateway.edge.access.limiter import Grant, Limiter
from tokenway.gateway.edge.access.memory import Holding, MemoryAccounts

__all__ = ["Grant", "Holding", "Keyring", "Limiter", "MemoryAccounts", "new_key"]
