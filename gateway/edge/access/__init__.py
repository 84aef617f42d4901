"""Who may call, and how much."""

from tokenway.gateway.edge.access.keys import Keyring, new_key
from tokenway.gateway.edge.access.limiter import Grant, Limiter

__all__ = ["Grant", "Keyring", "Limiter", "new_key"]
