"""Two ways to wait for tasks, in which neither their errors nor the waiter's cancellation pass between them."""

import asyncio
from typing import Any


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def cancel_and_wait(task: asyncio.Future[Any]) -> None:
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # so that asyncio does not log it
    await asyncio.wait([task])
