import asyncio
import logging
import random

import pytest

from tests.gateway.fleet.fakes import (
    Ticket,
    answer,
    begin,
    continuation,
    healthy,
    in_order,
    replicas,
    request,
    steps_of,
    until,
)
from tokenway.backends import EngineError, RequestError
from tokenway.gateway.errors import ApiError
from tokenway.gateway.fleet import Lease
from tokenway.gateway.fleet.batches import embed
from tokenway.gateway.http_errors import as_http

WHOLE = continuation([1, 2, 3], 8)
NO_WAIT = {"outage_timeout": 0}


async def fail(engine, request, index):
    raise EngineError("500 from 10.1.2.3")


@pytest.mark.parametrize("index", range(9))
async def test_an_answer_is_whole_wherever_its_engine_dies(lab, index):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].die_at(index)
    steps = await steps_of(pool, request(top_logprobs=0, score_prompt_from=1), ticket := Ticket())
    assert [token for step in steps for token in step.ids] == WHOLE
    assert [-score.logprob for step in steps for score in step.scores] == WHOLE
    assert [step.finish for step in steps if step.finish] == ["length"]
    assert sum(step.prompt_scores is not None for step in steps) == 1
    assert ticket.cached_tokens == 2


async def test_the_next_replica_gets_the_answer_apart_from_the_prompt(lab):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].die_at(3)
    ticket = Ticket()
    await answer(pool, request(), ticket)
    assert lab["b"].requests == [request(generated=WHOLE[:3], max_tokens=5)]
    assert (ticket.replica, ticket.failovers) == ("b", 1)
    assert (lab.events["failed_over"], lab.events["ejected"], healthy(pool)) == (1, 1, {"b"})


async def test_nothing_follows_a_stop_id_whose_finish_was_lost(lab):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].die_at(3)
    steps = await steps_of(pool, request(stop_ids=frozenset({WHOLE[2]})))
    assert ([token for step in steps for token in step.ids], steps[-1].finish) == (WHOLE[:3], "stop")
    assert lab["b"].requests == []


async def test_the_requests_own_fault_is_not_retried(lab):
    async def refuse(*_):
        raise RequestError("seed: too odd", param="seed")

    pool = await lab.pool(in_order("a", "b"))
    lab["a"].before_token = refuse
    with pytest.raises(ApiError, match="too odd") as raised:
        await answer(pool, request())
    assert (as_http(raised.value).status, raised.value.param, lab["b"].requests) == (400, "seed", [])


async def test_a_request_that_meets_a_bug_in_an_adapter_is_tried_elsewhere(lab):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].before_token = lambda *_: 1 / 0
    assert await answer(pool, request()) == WHOLE


@pytest.mark.parametrize("allowed", [False, True])
async def test_other_weights_continue_an_answer_only_if_allowed(lab, allowed):
    fleet = replicas("a") + replicas("q4", tier=1, checkpoint="q4") + replicas("c", tier=2)
    pool = await lab.pool(fleet, failover={"across_checkpoints": allowed})
    lab["a"].die_at(3)
    ticket = Ticket()
    await answer(pool, request(), ticket)
    assert ticket.replica == ("q4" if allowed else "c")


async def test_other_weights_may_take_a_request_that_has_no_token_yet(lab):
    pool = await lab.pool(replicas("a") + replicas("q4", tier=1, source="q4.gguf"))
    lab["a"].die_at(0)
    assert await answer(pool, request()) == WHOLE


async def test_a_request_that_kills_engines_is_stopped_at_two(lab):
    pool = await lab.pool(replicas(*"abcd"))
    for engine in lab.engines.values():
        engine.die_at(0)
    with pytest.raises(ApiError) as raised:
        await answer(pool, request())
    assert as_http(raised.value).headers["x-should-retry"] == "false"
    assert sum(engine.alive for engine in lab.engines.values()) == 2


@pytest.mark.parametrize(("tokens_between", "killed"), [(2, 4), (16, 11)])
async def test_an_answer_that_makes_headway_may_move_more_often_but_not_forever(lab, tokens_between, killed):
    pool = await lab.pool(replicas(*"abcdefghijklmn"))
    for engine in lab.engines.values():
        engine.die_at(tokens_between)
    with pytest.raises(ApiError):
        await answer(pool, request(max_tokens=900))
    assert sum(not engine.alive for engine in lab.engines.values()) == killed


async def test_replicas_that_were_dead_already_cost_no_retry(lab):
    pool = await lab.pool(in_order(*"abcdef"), health={"interval": 600})
    for name in "abcde":
        lab[name].alive = False
    assert await answer(pool, request()) == WHOLE


async def test_an_answer_waits_for_its_only_replica_to_return(lab):
    pool = await lab.pool(replicas("a"), health={"interval": 0.01, "backoff": 0.01})
    lab["a"].die_at(3)
    task = await begin(pool, request())
    await until(lambda: pool.queued)
    lab["a"].before_token, lab["a"].alive = None, True
    assert await task == WHOLE


async def test_the_only_replica_stays_in_service_however_many_requests_fail(lab):
    pool = await lab.pool(replicas("a"))
    lab["a"].before_token = fail
    for _ in range(10):
        with pytest.raises(ApiError):
            await answer(pool, request())
    assert len(lab["a"].requests) == 20
    lab["a"].before_token = None
    assert await answer(pool, request()) == WHOLE


async def test_retries_stop_when_their_budget_is_spent(lab):
    pool = await lab.pool(replicas("a"), failover={"retry_burst": 5, "retry_ratio": 0.125})
    lab["a"].before_token = fail
    await asyncio.gather(*[answer(pool, request()) for _ in range(50)], return_exceptions=True)
    assert lab.events["retried"] == 5
    for _ in range(80):
        await asyncio.gather(answer(pool, request()), return_exceptions=True)
    assert lab.events["retried"] == 5 + 10


async def test_every_stream_of_a_dead_replica_moves_whatever_the_budget(lab):
    pool = await lab.pool(in_order("a", "b"), failover={"retry_burst": 0})
    gate = lab["a"].hold()
    tasks = [await begin(pool, request()) for _ in range(200)]
    lab["a"].alive = False
    gate.set()
    assert await asyncio.gather(*tasks) == [WHOLE] * 200


async def test_embeddings_are_retried_elsewhere(lab):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].alive = False
    assert await embed(Lease(pool, "anonymous"), [[1, 2], [3]], {}) == [[2.0], [1.0]]


async def test_no_address_reaches_the_client_or_the_log(lab, caplog):
    caplog.set_level(logging.INFO)
    pool = await lab.pool(replicas("a"), queue=NO_WAIT)
    lab["a"].die_at(3)
    with pytest.raises(ApiError) as raised:
        await answer(pool, request())
    assert "ejected" in caplog.text
    assert "10.1.2.3" not in f"{raised.value} {caplog.text}"


async def test_clients_that_leave_at_any_moment_leak_no_slot(lab):
    rng = random.Random(0)
    patient = {"max_crashes": 100, "max_retries": 100, "max_moves": 100}  # two replicas may die on one request
    quick = {"interval": 0.001, "backoff": 0.001}
    pool = await lab.pool(replicas(*"abc", max_concurrency=3), health=quick, failover=patient)
    tasks = []
    for _ in range(2000):
        tasks.append(await begin(pool, request(max_tokens=20)))
        rng.choice(tasks[-20:]).cancel()
        lab[rng.choice("ab")].alive = rng.random() < 0.9
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(result) for result in results} - {ApiError} == {list, asyncio.CancelledError}
    assert (pool.queued, [status.running for status in pool.status()]) == (0, [0, 0, 0])
