"""A replica that is up and wrong is taken out, and no other."""

import asyncio
from contextlib import aclosing

import pytest

from tests.gateway.fleet.fakes import (
    CONTROL,
    Ticket,
    answer,
    begin,
    continuation,
    healthy,
    in_order,
    replicas,
    request,
    stream,
    until,
)
from tests.gateway.fleet.virtual_time import run_in_virtual_time
from tokenway.backends import Backend, Capabilities, EngineError, Sampling, Score, Step

AUDITS = {"audit_interval": 30}
WHOLE = continuation([1, 2, 3], 8)
BANG = ord("!")


class Weights(Backend):
    """Every logprob is `logprob`, give or take `noise`."""

    def __init__(self, logprob=-2.0, noise=0.0, *, scores_prompts=True):
        self.logprob, self.noise, self.scores_prompts = logprob, noise, scores_prompts
        self.junk = self.version = None
        self.alive = self.can_score = True
        self.audits = 0

    async def connect(self):
        await self.probe()
        return Capabilities(context_length=1000, prompt_logprobs=self.scores_prompts)

    async def probe(self):
        if not self.alive:
            raise EngineError("gone")

    def score(self, at):
        return Score(self.logprob + self.noise * (-1) ** at)

    async def generate(self, request):
        self.audits += request.headers.get("x-request-id") == "tokenway-audit" and request.top_logprobs is None
        ids = [*request.prompt, *request.generated]
        if request.score_prompt_from and not self.can_score:
            raise EngineError("busy")
        if request.score_prompt_from:
            yield Step(prompt_scores=[self.score(at) for at in range(request.score_prompt_from, len(ids))])
        for token in continuation(ids, request.max_tokens):
            await asyncio.sleep(0.01)
            await self.probe()
            forced = next(iter(request.sampling.logit_bias), token)
            yield Step([forced if self.junk is None else self.junk], [self.score(len(ids))])
        yield Step(finish="length", weight_version=self.version)


def in_virtual_time(test):
    """Gives a test a lab of its own in place of the fixture."""

    def run(case):
        async def scenario(lab):
            lab.engines.default_factory = Weights
            await test(lab, case)

        run_in_virtual_time(scenario)

    return run


@pytest.mark.parametrize("case", [True, False], ids=["scores prompts", "forces tokens"])
@in_virtual_time
async def test_damaged_weights_never_serve_and_come_back_when_mended(lab, case):
    lab.engines["a"] = Weights(-6.0, scores_prompts=case)
    pool = await lab.pool(replicas(*"abc"), health=AUDITS)
    assert healthy(pool) == {"b", "c"}
    await asyncio.sleep(300)
    status = pool.status()[0]
    assert (status.state, status.wrong) == ("down", True)
    assert status.last_failure.cause.startswith("wrong answers")
    assert lab["a"].audits < 20
    lab["a"].logprob = -2.0
    await asyncio.sleep(35)
    assert healthy(pool) == {"a", "b", "c"}
    assert not pool.status()[0].wrong


async def after_change(lab, members, **changes):
    """The pool, a minute after these changes to engines by name."""
    for engine in changes:
        lab[engine].version = "1" if "version" in changes[engine] else None
    pool = await lab.pool(members, health=AUDITS)
    await asyncio.sleep(10)
    for engine, fields in changes.items():
        vars(lab[engine]).update(fields)
    await asyncio.sleep(60)
    return pool


WORSE, GUESSING = {"logprob": -4.0}, {"logprob": -11.0}


@pytest.mark.parametrize(
    "case",
    [
        ({"a": WORSE}, "bc"),
        ({"a": WORSE, "b": GUESSING}, "c"),
        ({"a": {"junk": BANG}}, "bc"),
        ({"a": {"logprob": -2.5, "noise": 0.9}}, "abc"),  # a quantization
        ({"a": {"logprob": -1.7}}, "abc"),  # a trainer's step
        (dict.fromkeys("abc", WORSE), "abc"),  # new weights everywhere
        ({"a": WORSE | {"version": "2"}, "b": {"version": "1"}, "c": {"version": "1"}}, "abc"),
    ],
)
@in_virtual_time
async def test_who_is_up_a_minute_after_a_change(lab, case):
    changes, up = case
    assert healthy(await after_change(lab, replicas(*"abc"), **changes)) == set(up)


@pytest.mark.parametrize("case", ["a", "abc"])
@in_virtual_time
async def test_the_last_replica_is_reported_and_kept(lab, case):
    pool = await after_change(lab, replicas(*case), **dict.fromkeys(case, GUESSING))
    assert len(healthy(pool)) == 1
    assert all(status.wrong and "audit" in status.last_failure.cause for status in pool.status())


@pytest.mark.parametrize("case", [({}, "ab"), (GUESSING, "b")])
@in_virtual_time
async def test_another_checkpoint_is_compared_with_its_own_past_alone(lab, case):
    lab["a"].logprob = -5.0
    pool = await after_change(lab, replicas("a", checkpoint="small") + replicas("b"), a=case[0])
    assert healthy(pool) == set(case[1])


@pytest.mark.parametrize("case", [BANG, 0, CONTROL + 7])
@in_virtual_time
async def test_junk_between_two_audits_reaches_no_client(lab, case):
    pool = await lab.pool(in_order("a", "b"), health=AUDITS)
    await asyncio.sleep(5)
    async with aclosing(stream(pool, request())) as steps:
        ids = list((await anext(steps)).ids)
        lab["a"].junk = case
        others = asyncio.gather(*(answer(pool, request()) for _ in range(5)))
        ids += [token async for step in steps for token in step.ids]
    assert [ids, *await others] == [WHOLE] * 6
    assert healthy(pool) == {"b"}


@pytest.mark.parametrize("case", [1, 3, 20])
@in_virtual_time
async def test_a_client_that_asks_for_junk_gets_it_and_takes_nobody_out(lab, case):
    pool = await lab.pool(in_order("a", "b"), health=AUDITS)
    await asyncio.sleep(5)
    asked = request(max_tokens=case, sampling=Sampling(logit_bias={BANG: 100}))
    assert await asyncio.gather(*(answer(pool, asked) for _ in range(50))) == [[BANG] * case] * 50
    assert healthy(pool) == {"a", "b"}
    assert lab["a"].audits == 2


@pytest.mark.parametrize("case", [(0.05, False, "b"), (0.4, False, "c"), (0.4, True, "b")])
@in_virtual_time
async def test_an_answer_does_not_move_to_weights_that_differ(lab, case):
    lab["b"].noise, across_checkpoints, taker = case
    pool = await lab.pool(in_order(*"abc"), health=AUDITS, failover={"across_checkpoints": across_checkpoints})
    ticket = Ticket()
    async for _ in stream(pool, request(), ticket):
        lab["a"].alive = False
    assert (ticket.ids, ticket.replica) == (WHOLE, taker)


@pytest.mark.parametrize("case", ["b"])
@in_virtual_time
async def test_a_scoring_that_fails_acquits_nobody(lab, case):
    pool = await after_change(lab, replicas("a", "b"), a=WORSE)
    lab["a"].can_score = False
    await asyncio.sleep(120)
    assert healthy(pool) == {case}


@pytest.mark.parametrize("case", ["ab"])
@in_virtual_time
async def test_a_replica_that_has_long_been_dead_is_no_measure_for_new_weights(lab, case):
    pool = await after_change(lab, replicas(*"abc"), c={"alive": False})
    for name in case:
        lab[name].logprob = -4.0
    await asyncio.sleep(120)
    assert healthy(pool) == set(case)


async def test_a_lone_engine_on_this_machine_is_audited_when_it_is_idle(lab):
    def audits():
        return [each for each in lab["a"].requests if each.headers.get("x-request-id") == "tokenway-audit"]

    lab["a"].in_process = True
    gate = lab["a"].hold()
    pool = await lab.pool(replicas("a"), health=AUDITS | {"interval": 0.2})
    running = await begin(pool, request())
    await asyncio.sleep(0.5)
    assert not audits()
    gate.set()
    await running
    await until(audits)


@pytest.mark.parametrize("case", [("a", 1), ("ab", 4)])
@in_virtual_time
async def test_an_engine_that_answers_no_audit_is_asked_less_often_if_it_is_alone(lab, case):
    names, expected = case
    tries = []

    async def refuse(request):
        tries.append(request)
        raise EngineError("no")
        yield

    lab["a"].generate = refuse
    await lab.pool(replicas(*names), health=AUDITS)
    await asyncio.sleep(110)
    assert len(tries) == expected
