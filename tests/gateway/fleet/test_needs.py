import pytest

from tests.gateway.fleet.fakes import Ticket, answer, in_order, replicas, request, steps_of, until
from tokenway.backends import Constraint, RequestError
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.errors import ApiError, renaming
from tokenway.gateway.fleet import ReplicaSettings
from tokenway.gateway.http_errors import as_http

AS_IN_CHAT = ChatBody(model="m", messages=[]).request(Adjustments()).field_names
LIMITED = {"context_length": 100, "prompt_logprobs": False, "max_top_logprobs": 5}
DEMANDS = [
    (request(top_logprobs=0, score_prompt_from=1), "echo", "unsupported"),
    (request(top_logprobs=6), "top_logprobs", "unsupported"),
    (request(constraint=Constraint("regex", "a")), "response_format", "unsupported"),
    (request(max_tokens=98), "max_tokens", "context_length_exceeded"),
]


@pytest.mark.parametrize("demand", [demand for demand, *_ in DEMANDS])
async def test_a_request_goes_to_a_replica_that_can_serve_it(lab, demand):
    lab["a"].can(**LIMITED)
    lab["b"].can(constraints=frozenset({"regex"}))
    ticket = Ticket()
    await answer(await lab.pool(in_order("a", "b")), demand, ticket)
    assert ticket.replica == "b"


@pytest.mark.parametrize(("demand", "param", "code"), DEMANDS)
async def test_what_no_replica_can_do_is_refused_by_name(lab, demand, param, code):
    lab["a"].can(**LIMITED)
    with pytest.raises(ApiError) as raised, renaming(AS_IN_CHAT):
        await answer(await lab.pool(replicas("a")), demand)
    assert (as_http(raised.value).status, raised.value.param, raised.value.code) == (400, param, code)


async def test_overflow_gives_both_numbers(lab):
    with pytest.raises(ApiError, match=r"1000 tokens.*needs 1003"):
        await answer(await lab.pool(replicas("a")), request(max_tokens=1000))


async def test_a_request_whose_only_able_replica_is_down_may_be_sent_again(lab):
    lab["a"].can(**LIMITED)
    pool = await lab.pool(replicas("a", "b"), health={"interval": 0.01})
    lab["b"].alive = False
    await until(lambda: lab.events["ejected"])
    with pytest.raises(ApiError) as raised:
        await answer(pool, DEMANDS[0][0])
    assert as_http(raised.value).status == 503


async def test_an_open_ended_answer_is_clipped_to_each_replicas_context(lab):
    lab["b"].can(**LIMITED)
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].die_at(10)
    steps = await steps_of(pool, request(max_tokens=5000), Ticket(open_ended=True))
    assert (lab["a"].requests[0].max_tokens, lab["b"].requests[0].max_tokens) == (997, 87)
    assert steps[-1].finish == "length"


async def test_a_schema_that_one_kind_of_engine_cannot_enforce_goes_to_another_kind(lab):
    async def refuse(*_):
        raise RequestError("this engine ignores `multipleOf`", code="unsupported_constraint")

    for name in "abc":
        lab[name].can(constraints=frozenset({"json_schema"}))
    lab["a"].before_token = lab["b"].before_token = refuse
    pool = await lab.pool([*in_order("a", "b"), ReplicaSettings(backend="other", url="c", tier=2)])
    constrained = request(constraint=Constraint("json_schema", "{}"))
    await answer(pool, constrained)
    assert [len(lab[name].requests) for name in "abc"] == [1, 0, 1]
    lab["c"].before_token = refuse
    with pytest.raises(ApiError, match=r"response_format: .*multipleOf") as raised, renaming(AS_IN_CHAT):
        await answer(pool, constrained)
    assert (as_http(raised.value).status, raised.value.code) == (400, "unsupported")
