"""A store in this process."""

import asyncio
import time
from collections.abc import Callable, Sequence

from cachetools import TTLCache

from tokenway.gateway.storage.base import ENTRY_BYTES
from tokenway.gateway.storage.settings import StorageSettings

SWEEP_SECONDS = 10


class MemoryStore:
    def __init__(self, settings: StorageSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._cache: TTLCache[str, bytes] = TTLCache(settings.max_bytes, settings.ttl, clock, _cost)
        self._sweeping: asyncio.Task[None] | None = None

    async def get(self, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        values = [self._cache.get(name) for name in names]
        if renew:
            self._cache.update((name, value) for name, value in zip(names, values, strict=True) if value)
        return values

    async def put(self, name: str, value: bytes) -> bool:
        if _cost(value) > self._cache.maxsize:
            return False
        self._cache[name] = value
        self._sweeping = self._sweeping or asyncio.create_task(self._sweep())
        return True

    async def delete(self, name: str) -> bool:
        return self._cache.pop(name, None) is not None

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()

    async def _sweep(self) -> None:
        """The cache frees what has expired only when it is written to, and an idle server must forget too."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._cache.expire()


def _cost(value: bytes) -> int:
    return len(value) + ENTRY_BYTES
