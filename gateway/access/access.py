"""The keys of one gateway process, and the requests that are running under them."""

from collections.abc import Callable

from tokenway.gateway.access.key_use import KeyUse
from tokenway.gateway.access.keys import Keyring
from tokenway.gateway.access.limiter import Limiter
from tokenway.gateway.access.memory import MemoryAccounts, MemoryCharge
from tokenway.gateway.access.visit import ModelNames, Visit


class Access:
    """Lets callers in, and keeps count of what each key uses."""

    def __init__(self, keyring: Keyring, limiter: Limiter) -> None:
        self.keyring = keyring
        self._limiter = limiter
        self._memory = MemoryAccounts()
        self._visits: set[Visit] = set()
        self._use: dict[str, KeyUse] = {}

    def enter(self, secret: str | None, memory_limit: int, on_revocation: Callable[[], object]) -> Visit:
        """Lets in the caller who shows this secret, or raises UnauthorizedError. The door must call `leave`."""
        identity = self.keyring.identify(secret)
        memory = MemoryCharge(self._memory, identity.account, memory_limit)
        visit = Visit(identity, self._limiter, memory, on_revocation)
        self._visits.add(visit)
        return visit

    def leave(self, visit: Visit) -> None:
        self._visits.remove(visit)
        visit.caller.memory.resize(0)

    def change_keys(self, keyring: Keyring, model_names: ModelNames) -> None:
        """Puts a new keyring in force, also for the requests that are running."""
        self.keyring = keyring
        for visit in list(self._visits):
            visit.recheck(keyring, model_names)

    def use_of(self, key_name: str) -> KeyUse:
        if key_name not in self._use:
            self._use[key_name] = KeyUse(key_name)
        return self._use[key_name]

    async def close(self) -> None:
        await self._limiter.close()
