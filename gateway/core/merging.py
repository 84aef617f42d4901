"""Several streams as one, and a stream as a whole."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from itertools import chain
from typing import TypeVar

from tokenway.gateway.schema import Delta

T = TypeVar("T")
MAX_PARALLEL = 32  # of one request's streams, so that a large batch does not fill the model's queue


async def merge(streams: Iterable[AsyncGenerator[T, None]], count: int) -> AsyncGenerator[T, None]:
    """Items as they come. The first failure ends all of the streams."""
    waiting = iter(streams)
    arrivals: asyncio.Queue[T | Exception | None] = asyncio.Queue(MAX_PARALLEL)

    async def pump() -> None:
        try:
            for stream in waiting:
                async with aclosing(stream):
                    async for item in stream:
                        await arrivals.put(item)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    pumps = [asyncio.create_task(pump()) for _ in range(min(count, MAX_PARALLEL))]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)


def fold(deltas: Sequence[Delta]) -> Delta:
    """One choice's deltas, joined: this is all that a whole reply is."""
    first, last = deltas[0], deltas[-1]
    return Delta(
        first.index,
        content="".join([delta.content for delta in deltas]),
        reasoning="".join([delta.reasoning for delta in deltas]),
        calls=list(chain.from_iterable([delta.calls for delta in deltas])),
        entries=list(chain.from_iterable([delta.entries for delta in deltas])),
        ids=list(chain.from_iterable([delta.ids for delta in deltas])),
        prompt_scores=first.prompt_scores,
        finish=last.finish,
        stop_string=last.stop_string,
    )
