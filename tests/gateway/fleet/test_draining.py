import asyncio
import logging

import pytest

from tests.gateway.fleet.fakes import answer, begin, continuation, replicas, request, settings, until
from tokenway.gateway.errors import UnavailableError

WHOLE = continuation([1, 2, 3], 8)


def states(pool):
    return [(status.name, status.state, status.running) for status in pool.status()]


async def test_a_draining_replica_gets_no_new_work_says_when_it_is_empty_and_can_return(lab, caplog):
    caplog.set_level(logging.INFO)
    pool = await lab.pool(replicas("a") + replicas("b", tier=1))
    gate = lab["a"].hold()
    running = await begin(pool, request())
    await pool.configure(replicas("a", drain=True) + replicas("b", tier=1), settings())
    assert await answer(pool, request()) == WHOLE
    assert states(pool) == [("a", "draining", 1), ("b", "up", 0)]
    assert "is drained" not in caplog.text
    gate.set()
    assert await running == WHOLE
    assert states(pool)[0] == ("a", "drained", 0)
    assert caplog.text.count("replica a of model is drained") == 1

    await pool.configure(replicas("a") + replicas("b", tier=1), settings())
    await answer(pool, request())
    assert (len(lab["a"].requests), lab["a"].connects, states(pool)[0]) == (2, 1, ("a", "up", 0))


async def test_the_queue_goes_to_another_replica(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1) + replicas("b", tier=1))
    gate = lab["a"].hold()
    running, queued = await begin(pool, request()), await begin(pool, request())
    await pool.configure(replicas("a", max_concurrency=1, drain=True) + replicas("b", tier=1), settings())
    assert (await queued, len(lab["b"].requests)) == (WHOLE, 1)
    gate.set()
    await running


async def test_the_last_healthy_replica_finishes_the_queue_and_takes_nothing_new(lab, caplog):
    lab["b"].alive = False
    pool = await lab.pool(replicas("a", "b", max_concurrency=1))
    gate = lab["a"].hold()
    accepted = [await begin(pool, request()) for _ in range(4)]
    drained = replicas("a", max_concurrency=1, drain=True) + replicas("b")
    await pool.configure(drained, settings(queue={"outage_timeout": 0}))
    with pytest.raises(UnavailableError, match="no engine"):
        await answer(pool, request())
    assert (pool.ready, pool.context_length) == (False, 1000)
    assert "every replica of model is draining or down" in caplog.text
    gate.set()
    assert await asyncio.gather(*accepted) == [WHOLE] * 4


async def test_a_replica_may_start_out_drained(lab):
    pool = await lab.pool(replicas("a", drain=True) + replicas("b", tier=1))
    await answer(pool, request())
    assert (states(pool)[0], lab["a"].requests) == (("a", "drained", 0), [])


async def test_a_removed_replica_is_listed_until_it_is_empty(lab, caplog):
    caplog.set_level(logging.INFO)
    pool = await lab.pool(replicas("a"))
    gate = lab["a"].hold()
    running = await begin(pool, request())
    await pool.configure(replicas("b"), settings())
    assert states(pool) == [("b", "up", 0), ("a", "draining", 1)]
    gate.set()
    await running
    assert states(pool) == [("b", "up", 0)]
    assert "replica a of model is drained" in caplog.text
    await until(lambda: lab["a"].closes)
