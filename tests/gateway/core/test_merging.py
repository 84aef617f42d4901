import asyncio

import pytest

from tokenway.gateway.core.merging import MAX_PARALLEL, merge


async def test_a_large_batch_runs_a_bounded_number_at_once_and_loses_nothing():
    running, most = set(), 0

    async def stream(number):
        nonlocal most
        running.add(number)
        most = max(most, len(running))
        await asyncio.sleep(0)
        yield number
        running.remove(number)

    assert sorted([item async for item in merge(map(stream, range(200)), 200)]) == list(range(200))
    assert most == MAX_PARALLEL


async def test_one_failure_closes_the_other_streams():
    closed = []

    async def stream(fails):
        try:
            yield 0
            if fails:
                raise LookupError
            await asyncio.Event().wait()
        finally:
            closed.append(fails)

    with pytest.raises(LookupError):
        async for _ in merge(map(stream, [False, True, False]), 3):
            pass
    assert len(closed) == 3
