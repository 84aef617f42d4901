"""A store in this process. `valkey.py` has the same rules in Lua."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from cachetools import TTLCache

from tokenway.gateway.storage.base import ENTRY_BYTES
from tokenway.gateway.storage.settings import StorageSettings

SWEEP_SECONDS = 10


class MemoryStore:
    def __init__(self, settings: StorageSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit = settings.max_bytes
        self._by_owner: dict[str, TTLCache[str, bytes]] = defaultdict(
            lambda: TTLCache(settings.max_bytes, settings.ttl, clock, _cost)
        )
        self._sweeping: asyncio.Task[None] | None = None

    async def get(self, owner: str, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        entries = self._by_owner[owner]
        values = [entries.get(name) for name in names]
        if renew:
            entries.update((name, value) for name, value in zip(names, values, strict=True) if value)
        return values

    async def put(self, owner: str, name: str, value: bytes, needs: Sequence[str] = ()) -> bool:
        needed = await self.get(owner, needs, renew=True)
        if None in needed:
            return False
        least_own = _cost(value) + sum(_cost(each) for each in needed if each)
        held = {holder: entries.currsize for holder, entries in self._by_owner.items()}
        # Others give way only for as long as they hold more than this owner does.
        least_of_others = sum(min(size, least_own) for holder, size in held.items() if holder != owner)
        if least_own + least_of_others > self._limit:
            return False
        while sum(held.values()) + _cost(value) > self._limit:
            own = held[owner] + _cost(value)
            largest = max(held, key=held.__getitem__)
            giver = largest if held[largest] > own else owner
            with suppress(KeyError):  # its last entry has just expired
                self._by_owner[giver].popitem()
            held[giver] = self._by_owner[giver].currsize
        self._by_owner[owner][name] = value
        self._sweeping = self._sweeping or asyncio.create_task(self._sweep())
        return True

    async def delete(self, owner: str, name: str) -> bool:
        return self._by_owner[owner].pop(name, None) is not None

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()

    async def _sweep(self) -> None:
        """A cache frees what has expired only when it is used, and an idle server must forget too."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for entries in self._by_owner.values():
                entries.expire()


def _cost(value: bytes) -> int:
    return len(value) + ENTRY_BYTES
