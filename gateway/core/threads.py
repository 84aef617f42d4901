"""Worker threads, of which no tenant can take all."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
THREADS_PER_TENANT = min(max(1, (os.cpu_count() or 1) // 2), 4)  # so that the event loop always has a core
_POOL = ThreadPoolExecutor(16 * THREADS_PER_TENANT, thread_name_prefix="tokenway-request")
_SHARES: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = WeakValueDictionary()


async def on_thread(tenant: str, call: Callable[[], T]) -> T:
    """A thread cannot be stopped, so a caller who is cancelled waits for it, and keeps whatever it holds until then."""
    loop = asyncio.get_running_loop()
    async with _SHARES.setdefault((loop, tenant), asyncio.Semaphore(THREADS_PER_TENANT)):
        work = loop.run_in_executor(_POOL, copy_context().run, call)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            await asyncio.gather(work, return_exceptions=True)
            raise
        finally:
            del work  # an error's traceback would hold it, and so itself, until the next collection
