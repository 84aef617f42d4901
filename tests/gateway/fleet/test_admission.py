import asyncio

import pytest

from tests.gateway.fleet.fakes import Ticket, answer, begin, continuation, in_order, replicas, request, settings, until
from tokenway.gateway.errors import ApiError
from tokenway.gateway.http_errors import as_http


async def refusal(task):
    with pytest.raises(ApiError) as raised:
        await task
    assert "retry-after" in as_http(raised.value).headers
    return as_http(raised.value).status


async def test_a_burst_queues_behind_the_engines_own_cap(lab):
    lab["a"].can(max_concurrency=4)
    pool = await lab.pool(replicas("a"))
    gate = lab["a"].hold()
    ticket = Ticket()
    tasks = [await begin(pool, request([number]), ticket) for number in range(1000)]
    assert (lab["a"].running, pool.queued) == (4, 996)
    gate.set()
    assert await asyncio.gather(*tasks) == [continuation([number], 8) for number in range(1000)]
    assert [asked.prompt[0] for asked in lab["a"].requests] == list(range(1000))
    assert ticket.queue_seconds > 0


async def test_a_full_queue_refuses_at_once(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1), queue={"size": 2})
    gate = lab["a"].hold()
    tasks = [await begin(pool, request()) for _ in range(3)]
    assert await refusal(answer(pool, request())) == 503
    gate.set()
    await asyncio.gather(*tasks)


async def test_a_wait_has_a_limit(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1), queue={"timeout": 0.02})
    gate = lab["a"].hold()
    running = await begin(pool, request())
    assert (await refusal(answer(pool, request())), pool.queued) == (503, 0)
    gate.set()
    await running


async def test_a_key_that_fills_the_queue_gives_way_to_others(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1), queue={"size": 4})
    gate = lab["a"].hold()
    greedy = [await begin(pool, request([1]), Ticket(account="greedy")) for _ in range(5)]
    modest = [await begin(pool, request([2]), Ticket(account="modest")) for _ in range(2)]
    assert [await refusal(greedy.pop()) for _ in range(2)] == [429, 429]
    assert await refusal(answer(pool, request(), Ticket(account="greedy"))) == 429
    gate.set()
    await asyncio.gather(*greedy, *modest)
    assert [asked.prompt[0] for asked in lab["a"].requests] == [1, 1, 2, 1, 2]


async def test_a_free_slot_goes_to_the_key_with_the_least_running(lab):
    pool = await lab.pool(replicas("a", max_concurrency=3))
    gate = lab["a"].hold()
    greedy = [await begin(pool, request([1]), Ticket(account="greedy")) for _ in range(10)]
    modest = await begin(pool, request([2]), Ticket(account="modest"))
    greedy.pop(0).cancel()
    await until(lambda: len(lab["a"].requests) == 4)
    assert lab["a"].requests[-1].prompt == [2]
    gate.set()
    await asyncio.gather(*greedy, modest)


async def test_a_waiter_for_one_replica_does_not_hold_up_those_behind_it(lab):
    lab["b"].can(prompt_logprobs=False)
    pool = await lab.pool(replicas("a", "b", max_concurrency=1))
    gate = lab["a"].hold()
    scoring = [await begin(pool, request(top_logprobs=0, score_prompt_from=1)) for _ in range(2)]
    await asyncio.gather(*[answer(pool, request()) for _ in range(3)])
    assert (len(lab["b"].requests), pool.queued) == (3, 1)
    gate.set()
    await asyncio.gather(*scoring)


async def test_a_broken_off_answer_goes_first_even_into_a_full_queue(lab):
    pool = await lab.pool(in_order("a", "b", max_concurrency=1), queue={"size": 1}, routing={"spill_over": True})
    gate_a, gate_b = lab["a"].hold(), lab["b"].hold()
    tasks = [await begin(pool, request([number])) for number in range(3)]
    lab["a"].alive = False
    gate_a.set()
    await until(lambda: pool.queued == 2)
    gate_b.set()
    await asyncio.gather(*tasks)
    assert [asked.prompt[0] for asked in lab["b"].requests] == [1, 0, 2]


async def test_waiters_give_up_when_every_replica_stays_down(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1), queue={"outage_timeout": 0.02})
    gate = lab["a"].hold()
    tasks = [await begin(pool, request()) for _ in range(3)]
    lab["a"].alive = False
    gate.set()
    assert [await refusal(task) for task in tasks] == [503] * 3


async def test_a_new_replica_takes_from_the_queue(lab):
    pool = await lab.pool(replicas("a", max_concurrency=1))
    gate = lab["a"].hold()
    running, waiting = [await begin(pool, request()) for _ in range(2)]
    await pool.configure(replicas("a", "b", max_concurrency=1), settings())
    assert await waiting == continuation([1, 2, 3], 8)
    gate.set()
    await running
