"""The heap while large requests come, and after them."""

import asyncio
import ctypes
import gc

LARGE_BYTES = 2**20  # held by one request
_QUIET_SECONDS = 3.0
_RARER = 100
_YOUNG_OBJECTS = 10_000
_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_malloc_arena() -> None:
    """glibc gives each thread its own, and cannot trim their ends. An in-process engine's threads do need theirs."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def collect_less_often() -> None:
    """Requests make next to no cycles, so a collection only walks what those in flight are about to free."""
    gc.freeze()  # what start-up made lives for good
    gc.set_threshold(_YOUNG_OBJECTS)


class Heap:
    def __init__(self) -> None:
        self._littered = asyncio.Event()

    def freed(self, size: int) -> None:
        if size > LARGE_BYTES:
            self._littered.set()

    async def keep_tidy(self) -> None:
        young, middle, full = gc.get_threshold()
        trim = getattr(_LIBC, "malloc_trim", None)  # only glibc has it, and needs it
        while await self._littered.wait():
            # Each large request would set off full collections, which stop every stream while they walk the others.
            gc.set_threshold(young, middle, full * _RARER)
            while self._littered.is_set():
                self._littered.clear()
                await asyncio.sleep(_QUIET_SECONDS)
            gc.set_threshold(young, middle, full)
            gc.collect()
            if trim:  # or a pod would stay near its peak
                await asyncio.to_thread(trim, 0)
