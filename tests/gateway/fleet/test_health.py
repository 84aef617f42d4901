import asyncio
import logging
from contextlib import aclosing

import pytest

from tests.gateway.fleet.fakes import answer, begin, continuation, healthy, in_order, replicas, request, stream, until
from tokenway.backends import Constraint, EngineError, SetupError
from tokenway.gateway.errors import ApiError
from tokenway.gateway.http_errors import as_http

QUICK = {"interval": 0.01, "backoff": 0.01}
IMPATIENT = {"first_token": 0.08, "between_tokens": 0.08, "prefill_rate": 1000}
WHOLE = continuation([1, 2, 3], 8)


def pause_at(index, seconds, when=lambda request: True):
    async def pause(engine, request, at):
        if at == index and when(request):
            await asyncio.sleep(seconds)

    return pause


async def test_probes_eject_a_replica_and_bring_it_back(lab):
    pool = await lab.pool(replicas("a"), health=QUICK)
    lab["a"].alive = False
    await until(lambda: not pool.ready)
    with pytest.raises(ApiError) as raised:
        await answer(pool, request())
    assert (as_http(raised.value).status, as_http(raised.value).headers["retry-after"]) == (503, "1")
    lab["a"].can(context_length=77)
    lab["a"].alive = True
    await until(lambda: pool.ready)
    assert pool.context_length == 77


async def test_a_probe_that_hangs_counts_as_failed(lab):
    pool = await lab.pool(replicas("a"), health={**QUICK, "timeout": 0.02})
    lab["a"].hung = True
    await until(lambda: not pool.ready)
    assert lab.events["ejected"] == 1


async def test_a_replica_whose_requests_fail_is_ejected_for_longer_each_time(lab, monkeypatch):
    async def fail(engine, request, index):
        if request.max_tokens > 1:
            raise EngineError("500")

    sleep, pauses = asyncio.sleep, []

    async def note_pause(seconds):
        if seconds >= 100:
            pauses.append(seconds)
        await sleep(0)

    pool = await lab.pool(in_order("a", "b"), health={"backoff": 100, "max_backoff": 500})
    lab["a"].before_token = fail
    monkeypatch.setattr(asyncio, "sleep", note_pause)
    while len(pauses) < 5:
        assert await answer(pool, request()) == WHOLE
    assert pauses == [100, 200, 400, 500, 500]


async def test_requests_that_fail_together_do_not_eject_a_replica(lab):
    async def fail(*_):
        await asyncio.sleep(0)
        raise EngineError("500")

    pool = await lab.pool(in_order("a", "b"))
    lab["a"].before_token = fail
    assert await asyncio.gather(*[answer(pool, request()) for _ in range(32)]) == [WHOLE] * 32
    assert lab.events["ejected"] == 0


@pytest.mark.parametrize("index", [0, 3])
async def test_a_silent_engine_counts_as_dead_though_its_probes_pass(lab, index):
    pool = await lab.pool(in_order("a", "b"), timeouts=IMPATIENT, health={"backoff": 600, "max_backoff": 600})
    lab["a"].before_token = pause_at(index, 600)
    assert await answer(pool, request()) == WHOLE
    assert healthy(pool) == {"b"}
    assert asyncio.current_task().cancelling() == 0


async def test_a_wedged_engine_returns_only_when_it_gives_a_token(lab):
    pool = await lab.pool(in_order("a", "b"), timeouts=IMPATIENT, health=QUICK)
    gate = lab["a"].hold()
    assert await answer(pool, request()) == WHOLE
    await until(lambda: lab["a"].connects > 3)
    assert (healthy(pool), lab.events["ejected"]) == ({"b"}, 1)
    gate.set()
    await until(lambda: healthy(pool) == {"a", "b"})


async def test_a_tight_token_timeout_does_not_cut_the_checks_on_connecting_short(lab):
    lab["a"].hung = True
    asyncio.get_running_loop().call_later(0.3, setattr, lab["a"], "hung", False)
    pool = await lab.pool(replicas("a"), timeouts={**IMPATIENT, "connect": 60}, health={"interval": 600})
    assert (pool.ready, lab["a"].connects) == (True, 1)


async def test_requests_that_pile_up_on_a_hung_engine_do_not_put_off_its_ejection(lab):
    pool = await lab.pool(in_order("a", "b", max_concurrency=1000), timeouts=IMPATIENT)
    lab["a"].hold()
    async with asyncio.timeout(30):  # their prompts add up to 100 seconds
        await asyncio.gather(*[answer(pool, request(range(100), 1)) for _ in range(1000)])
    assert lab.events["retried"] == 1000


async def test_a_stall_reaches_whichever_task_is_reading(lab):
    pool = await lab.pool(in_order("a", "b"), timeouts=IMPATIENT)
    lab["a"].before_token = pause_at(1, 600)
    async with aclosing(stream(pool, request())) as steps:
        first = await asyncio.ensure_future(anext(steps))
        assert [*first.ids, *[token async for step in steps for token in step.ids]] == WHOLE


async def test_one_silent_stream_moves_without_ejecting_a_replica_that_advances(lab):
    async def serve(engine, request, index):
        await asyncio.sleep(600 if request.max_tokens == 8 and index == 3 else 0.005)

    lab["a"].can(context_length=100_000)
    pool = await lab.pool(in_order("a", "b"), timeouts=IMPATIENT)
    lab["a"].before_token = serve
    neighbour = await begin(pool, request(max_tokens=10_000))
    assert await answer(pool, request()) == WHOLE
    assert (healthy(pool), lab.events["failed_over"]) == ({"a", "b"}, 1)
    neighbour.cancel()


async def test_a_long_prompt_is_given_time_and_so_are_the_streams_it_holds_up(lab):
    async def serve(engine, request, index):
        if index == (0 if len(request.prompt) > 3 else 2):
            await asyncio.sleep(0.3)

    pool = await lab.pool(in_order("a", "b"), timeouts={**IMPATIENT, "prefill_rate": 10})
    lab["a"].before_token = serve
    await asyncio.gather(answer(pool, request()), answer(pool, request(range(900))))
    assert lab["b"].requests == []


async def test_a_constraint_with_logprobs_is_given_time_for_a_second_pass(lab):
    lab["a"].can(constraints=frozenset({"regex"}))
    pool = await lab.pool(replicas("a"), timeouts={**IMPATIENT, "prefill_rate": 1})
    lab["a"].before_token = pause_at(7, 0.3)
    assert await answer(pool, request(constraint=Constraint("regex", ".*"), top_logprobs=0)) == WHOLE


async def test_a_replica_that_is_down_gets_no_time_for_its_prompts(lab):
    timeouts = {**IMPATIENT, "first_token": 600}
    pool = await lab.pool(in_order("a", "b"), timeouts=timeouts, health={**QUICK, "timeout": 0.02})
    lab["a"].hung = True
    async with asyncio.timeout(30):
        assert await answer(pool, request()) == WHOLE


async def test_a_slow_client_is_not_taken_for_a_hung_engine(lab):
    pool = await lab.pool(in_order("a", "b"), timeouts=IMPATIENT)
    async for step in stream(pool, request(max_tokens=1)):
        await asyncio.sleep(0.3 * len(step.ids))
    assert (healthy(pool), lab["b"].requests) == ({"a", "b"}, [])


async def test_a_stall_on_the_only_replica_fails_that_request_alone(lab):
    pool = await lab.pool(replicas("a"), timeouts=IMPATIENT)
    lab["a"].before_token = pause_at(0, 600, lambda request: request.max_tokens == 1)
    with pytest.raises(ApiError):
        await answer(pool, request(max_tokens=1))
    assert await answer(pool, request()) == WHOLE


async def test_a_remote_engines_setup_error_reaches_the_operator_once(lab, caplog):
    lab["a"].setup_error = SetupError("the vocabularies differ: name the right model")
    pool = await lab.pool(replicas("a"), health=QUICK)
    await until(lambda: lab["a"].connects > 3)
    assert pool.setup_error is lab["a"].setup_error
    assert ["name the right model" in line.message for line in caplog.records if line.levelno == logging.ERROR] == [
        True
    ]
    lab["a"].setup_error = None
    await until(lambda: pool.ready)
    assert pool.setup_error is None


async def test_a_bug_of_our_own_never_counts_against_a_replica(lab, caplog):
    pool = await lab.pool(replicas(*"abc"))
    for name in "abc":
        lab[name].before_token = lambda *_: int("a prompt's text")
    for _ in range(10):
        with pytest.raises(ApiError):
            await answer(pool, request())
    assert (healthy(pool), set(lab.events), len(lab["a"].requests)) == (set("abc"), {"miss"}, 10)
    assert "met a ValueError" in caplog.text
