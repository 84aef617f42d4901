"""How the adapters take what an engine says, or fails to say."""

import json
from math import inf

import pytest

from tests.backends.reference import tokenizer
from tests.backends.remote.scripted import HANG_UP, eventually, scripted, spec_for, whole
from tests.support.fake_replies import Completion
from tests.support.fake_vllm import continuation, fake_vllm, scored_continuation
from tokenway.backends.contract import ask
from tokenway.backends.interface import Constraint, EngineError, RequestError, SetupError, TokenRequest
from tokenway.backends.remote import llama_server, vllm

pytestmark = pytest.mark.usefixtures("closing_clients")

STREAM = b"HTTP/1.1 200 OK\r\n\r\n"


def events(*payloads):
    return b"".join(b"data: %b\n\n" % json.dumps(payload).encode() for payload in payloads)


def chunk(token, finish=None, **fields):
    return {"choices": [{"token_ids": [token], "finish_reason": finish, **fields}]}


def unchecked(adapter, url):
    backend = adapter.create(spec_for(url, tokenizer()))
    backend.context_length = 100
    return backend


@pytest.mark.parametrize("adapter", [vllm, llama_server])
@pytest.mark.parametrize("status", [301, 401, 403, 404, 429, 500, 502, 503])
async def test_these_statuses_are_the_replicas_fault(adapter, status):
    async with scripted(whole(b"<html>", status)) as server:
        with pytest.raises(EngineError, match=str(status)):
            await ask(unchecked(adapter, server.url), [1], 1)


@pytest.mark.parametrize(
    ("adapter", "status", "report", "param", "code"),
    [
        (vllm, 400, "top_p must be in (0, 1]: secret", "top_p", None),
        (vllm, 422, "input: secret", None, None),
        (vllm, 400, "secret: This model's maximum context length is 5 tokens", None, "context_length_exceeded"),
        (vllm, 413, "secret", None, "context_length_exceeded"),
        (llama_server, 400, "Field 'repeat_penalty': secret", "repetition_penalty", None),
        (llama_server, 400, "secret exceeds the available context size", None, "context_length_exceeded"),
        (llama_server, 500, "secret is too large to process", None, "context_length_exceeded"),
    ],
)
async def test_a_refusal_reaches_the_client_without_the_engines_words(adapter, status, report, param, code):
    async with scripted(whole(json.dumps({"error": {"message": report}}).encode(), status)) as server:
        with pytest.raises(RequestError) as refusal:
            await ask(unchecked(adapter, server.url), [1], 1)
    assert (refusal.value.param, refusal.value.code) == (param, code)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("adapter", "error", "param", "code"),
    [
        (vllm, {"message": "too high", "param": "top_p"}, "top_p", None),
        (vllm, {"message": "bad rule top_p", "param": None}, None, "unsupported_constraint"),
        (llama_server, {"message": "Field 'top_p': too high"}, "top_p", None),
        (llama_server, {"message": "bad rule top_p"}, None, "unsupported_constraint"),
    ],
)
async def test_a_constraint_takes_the_blame_unless_the_engine_names_a_setting(adapter, error, param, code):
    async with scripted(whole(json.dumps({"error": error}).encode(), 400)) as server:
        with pytest.raises(RequestError) as refusal:
            await ask(unchecked(adapter, server.url), [1], 1, constraint=Constraint("choice", '["a"]'))
    assert (refusal.value.param, refusal.value.code) == (param, code)


@pytest.mark.parametrize(("adapter", "report"), [(llama_server, b"context size"), (vllm, b"too large to process")])
async def test_a_500_is_an_overflow_only_in_the_engines_own_phrase_for_one(adapter, report):
    async with scripted(whole(report, 500)) as server:
        with pytest.raises(EngineError, match="500"):
            await ask(unchecked(adapter, server.url), [1], 1)


@pytest.mark.parametrize(
    ("adapter", "token"),
    [(vllm, chunk(5)), (llama_server, {"tokens": [5], "tokens_predicted": 1})],
    ids=["vllm", "llama"],
)
@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b"data: [DONE]\n\n",
        b"data: {\n\n",
        events({"error": {"message": "died", "code": 500}}),
        events(chunk(6, "abort")),
    ],
    ids=["nothing", "done", "not JSON", "error", "abort"],
)
async def test_a_stream_without_a_finish_is_an_engine_error(adapter, token, ending):
    async with scripted([STREAM + events(token) + ending, HANG_UP]) as server:
        with pytest.raises(EngineError):
            await ask(unchecked(adapter, server.url), [1], 5)


async def test_logprobs_that_were_asked_for_must_come():
    async with scripted(whole(events(chunk(5, "length")))) as server:
        with pytest.raises(EngineError, match="logprob"):
            await ask(unchecked(vllm, server.url), [1], 1, top_logprobs=1)


async def test_one_read_gives_one_step():
    async with scripted(whole(events(chunk(5), chunk(6), chunk(7, "length")))) as server:
        steps = unchecked(vllm, server.url).generate(TokenRequest(prompt=[1], max_tokens=3))
        assert [(step.ids, step.finish) async for step in steps] == [([5, 6, 7], "length")]


IMPOSSIBLE = {"token_id": 5, "logprob": -9999.0}


@pytest.mark.parametrize(
    "logprobs",
    [
        {"token_logprobs": [-9999.0], "top_logprobs": [{"token_id:5": -9999.0, "token_id:6": -0.5}]},
        {"content": [{**IMPOSSIBLE, "top_logprobs": [IMPOSSIBLE, {"token_id": 6, "logprob": -0.5}]}]},
    ],
    ids=["completions", "token route"],
)
async def test_an_impossible_token_has_minus_infinity(logprobs):
    async with scripted(whole(events(chunk(5, "length", logprobs=logprobs)))) as server:
        [score] = (await ask(unchecked(vllm, server.url), [1], 1, top_logprobs=2)).scores
    assert (score.logprob, score.top) == (-inf, [(6, -0.5), (5, -inf)])


async def test_weights_that_change_under_an_answer_are_all_named():
    spans = [{"version": "a", "start": 0, "end": 1}, {"version": "b", "start": 1, "end": 2}]
    async with scripted(whole(events(chunk(5), chunk(6, "length", weight_versions=spans)))) as server:
        answer = await ask(unchecked(vllm, server.url), [1], 2)
    assert (answer.ids, answer.weight_versions) == ([5, 6], ["a", "b"])


async def test_a_stop_id_that_vllm_adds_does_not_end_the_answer():
    async with scripted(whole(events(chunk(5, "stop"))), whole(events(chunk(6, "length")))) as server:
        assert (await ask(unchecked(vllm, server.url), [1], 2)).ids == [5, 6]
        assert b'"prompt":[1,5],' in server.requests[1]
        assert b'"max_tokens":1,' in server.requests[1]


async def test_a_schema_is_sent_plainly_to_a_vllm_that_refuses_structural_tags():
    refusal = whole(events({"error": {"message": "Invalid grammar: temperature", "param": None, "code": 400}}))
    constraint = Constraint("json_schema", '{"type": "null"}')
    async with scripted(refusal, whole(events(chunk(5, "length"))), refusal, refusal) as server:
        backend = unchecked(vllm, server.url)
        assert (await ask(backend, [1], 1, constraint=constraint)).ids == [5]
        assert b'"structured_outputs":{"json":' in server.requests[1]
        with pytest.raises(RequestError, match="cannot enforce"):
            await ask(backend, [1], 1, constraint=constraint)


@pytest.mark.parametrize("adapter", [vllm, llama_server])
async def test_a_constraint_is_not_begun_again_part_way(adapter):
    async with scripted() as server:
        with pytest.raises(RequestError, match="part-way"):
            await ask(unchecked(adapter, server.url), [1], 1, generated=[5], constraint=Constraint("choice", '["a"]'))


@pytest.mark.parametrize("token_route", [False, True])
async def test_the_fake_gives_its_exported_continuation_and_counts_its_cache(token_route):
    async with fake_vllm(api_key="k", token_route=token_route) as fake:
        backend, prompt = vllm.create(spec_for(fake.url, tokenizer(), api_key="k")), list(range(100, 140))
        await backend.connect()
        answer = await ask(backend, prompt, 200, top_logprobs=5, headers={"x-request-id": "r1"})
        assert [(i, score.logprob) for i, score in zip(answer.ids, answer.scores, strict=True)] == scored_continuation(
            prompt, 200
        )
        assert fake.last_headers["x-request-id"] == "r1"
        resumed = await ask(backend, prompt, 50, generated=answer.ids[:150])
        assert (resumed.ids, resumed.cached_tokens) == (continuation(prompt, 200)[150:], 32)
        assert (fake.stats.requests, fake.stats.connections) == (2, 1)
        assert backend._features.has_token_route == token_route


@pytest.mark.parametrize(
    "fields",
    [{"top_logprobs": 3}, {"top_logprobs": 2, "score_prompt_from": 1}, {"generated": [7, 8]}],
    ids=["logprobs", "prompt logprobs", "taken over"],
)
async def test_without_the_token_route_the_answers_and_the_salts_are_the_same(fields):
    async def answers(token_route):
        async with fake_vllm(token_route=token_route) as fake:
            backend = vllm.create(spec_for(fake.url, tokenizer()))
            await backend.connect()
            found = [await ask(backend, list(range(100, 140)), 5, cache_salt=salt, **fields) for salt in "aba"]
        return [(it.ids, it.scores, list(it.prompt_scores or ()), it.cached_tokens) for it in found]

    fallback = await answers(token_route=False)
    assert fallback == await answers(token_route=True)
    assert [cached for *_, cached in fallback][1:] == [fallback[0][-1], 32]


async def test_closing_a_stream_stops_the_work():
    async with fake_vllm(0.01) as fake:
        backend = vllm.create(spec_for(fake.url, tokenizer()))
        await backend.connect()
        steps = backend.generate(TokenRequest(prompt=[1], max_tokens=8000))
        await anext(steps)
        await steps.aclose()
        await eventually(lambda: fake.stats.cancelled == 1)


async def test_an_answer_is_cut_where_the_context_ends():
    async with fake_vllm(context_length=20) as fake:
        backend = vllm.create(spec_for(fake.url, tokenizer()))
        await backend.connect()
        assert len((await ask(backend, [5] * 17, 100)).ids) == 3
        assert len((await ask(backend, [5] * 20, 0, top_logprobs=0, score_prompt_from=1)).prompt_scores) == 19


@pytest.mark.parametrize(
    ("forced", "top"),
    [(0.0, [0.0, -80.0]), (3.0, [17.0, 15.0]), (-110.0, [-95.0, -97.0]), (103.0, [103.0, 17.0])],
    ids=["processed_logprobs", "raw_logits", "negative raw_logits", "processed_logits"],
)
async def test_logprobs_that_are_not_raw_are_refused(monkeypatch, forced, top):
    monkeypatch.setattr(Completion, "score", lambda *_: (7, forced, list(enumerate(top))))
    async with fake_vllm() as fake:
        with pytest.raises(SetupError, match="--logprobs-mode"):
            await vllm.create(spec_for(fake.url, tokenizer())).connect()


async def test_an_unknown_served_name_is_refused_with_the_known_ones():
    async with fake_vllm(model="base") as fake:
        with pytest.raises(SetupError, match="it serves base"):
            await vllm.create(spec_for(fake.url, tokenizer(), served_name="other")).connect()


async def test_vllm_is_not_taken_for_llama_server():
    async with fake_vllm() as fake:
        with pytest.raises(EngineError, match="404"):
            await llama_server.create(spec_for(fake.url, tokenizer())).connect()


@pytest.mark.slow
async def test_llama_server_is_not_taken_for_vllm(llama_server_url):
    with pytest.raises(SetupError, match="URL is that of a vLLM"):
        await vllm.create(spec_for(llama_server_url, tokenizer())).connect()
