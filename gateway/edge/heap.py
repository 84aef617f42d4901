"""Gives memory back to the system after large requests. glibc would keep it, and a pod would stay near its peak."""

import asyncio
import ctypes
import gc

LARGE_BYTES = 2**20  # held by one request
_QUIET_SECONDS = 3.0


class Heap:
    def __init__(self) -> None:
        self._littered = asyncio.Event()

    def freed(self, size: int) -> None:
        if size > LARGE_BYTES:
            self._littered.set()

    async def keep_trimming(self) -> None:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none
        while trim and await self._littered.wait():
            while self._littered.is_set():  # memory that is in steady use is not worth giving back
                self._littered.clear()
                await asyncio.sleep(_QUIET_SECONDS)
            gc.collect()  # an error's traceback may hold a request in a cycle
            await asyncio.to_thread(trim, 0)
