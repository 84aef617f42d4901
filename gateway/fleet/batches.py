"""Embedding and reranking, whose inputs go to one replica in one request."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from tokenway.backends import Backend, Pair
from tokenway.gateway.fleet.lease import Lease
from tokenway.gateway.fleet.needs import Needs

T = TypeVar("T")


async def embed(lease: Lease, inputs: Sequence[Sequence[int]], headers: Mapping[str, str]) -> list[list[float]]:
    """Gives one vector for each input. Raises only ApiError."""
    return await _run(lease, inputs, lambda backend: backend.embed(inputs, headers))


async def rerank(lease: Lease, pairs: Sequence[Pair], headers: Mapping[str, str]) -> list[float]:
    """Gives one logit for each pair. Raises only ApiError."""
    return await _run(lease, [pair.ids for pair in pairs], lambda backend: backend.rerank(pairs, headers))


async def _run(lease: Lease, inputs: Sequence[Sequence[int]], send: Callable[[Backend], Awaitable[T]]) -> T:
    """Sends the batch to one replica after another, until one answers or the lease gives up."""
    lengths = [len(ids) for ids in inputs]
    needs = Needs(prompt_tokens=max(lengths, default=0), work=inputs)
    try:
        while True:
            replica = await lease.acquire(needs)
            try:
                with replica.watchdog.watch_batch(sum(lengths)) as watch:
                    results = await send(replica.backend)
                    watch.heard()
                return results
            except Exception as error:
                await lease.recover(error, needs)
    finally:
        lease.release()
