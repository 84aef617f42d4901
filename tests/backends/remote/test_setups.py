"""Engines as operators run them: with speculative decoding, a reasoning parser, a bounded queue and sleep."""

import json
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress

import httpx
import pytest

from tests.backends.reference import tokenizer
from tests.backends.remote.hostile import random_cases
from tests.backends.remote.scripted import spec_for
from tests.support import engines
from tokenway.backends import Constraint, EngineError, OverloadedError, RequestError, Sampling, SetupError, TokenRequest
from tokenway.backends.contract import ask
from tokenway.backends.remote import llama_server, vllm
from tokenway.backends.remote.vllm import checks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("closing_clients")]

on_one_route = pytest.mark.parametrize("tuned", ["token route"], indirect=True)

QUEUE = 4
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 3}


def repetitive():
    """A prompt whose continuation is drafted, with tokens that end inside a character."""
    return tokenizer().encode("red green 世界 blue, " * 8 + "red")


async def connected(adapter, url, **fields):
    backend = adapter.create(spec_for(url, tokenizer(), **fields))
    await backend.connect()
    return backend


def assert_same(answer, expected, tolerance):
    assert answer.ids == expected.ids
    assert [s.logprob for s in answer.scores] == pytest.approx([s.logprob for s in expected.scores], abs=tolerance)
    assert [s.top[0][0] for s in answer.scores] == expected.ids


@pytest.mark.parametrize("slots", [1, 2])
async def test_llama_servers_drafted_tokens_get_their_logprobs(llama_server_url, slots):
    flags = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
    with engines.llama_server(*flags.split(), slots=slots, context_length=256) as server:
        drafted = await ask(await connected(llama_server, server.url), repetitive(), 16, top_logprobs=2)
    plain = await ask(await connected(llama_server, llama_server_url), repetitive(), 16, top_logprobs=2)
    assert_same(drafted, plain, 0.05)


async def test_llama_server_must_have_the_served_name(llama_server_url):
    await connected(llama_server, llama_server_url, served_name=engines.gguf_file().name)
    with pytest.raises(SetupError, match="no model named 'no-such-adapter'"):
        await connected(llama_server, llama_server_url, served_name="no-such-adapter")


@pytest.fixture(scope="module")
def tuned_url():
    """One server with every set-up at once, since each start takes a minute."""
    flags = ["--speculative-config", json.dumps(NGRAMS), "--reasoning-parser=qwen3", f"--max-num-queued-reqs={QUEUE}"]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as running:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        url = running.enter_context(engines.vllm_server(*flags, context_length=2048)).url
        patch.undo()
        yield url


@pytest.fixture(params=["token route", "older routes"])
async def tuned(request, tuned_url, monkeypatch):
    if request.param == "older routes":
        monkeypatch.setattr(checks, "GENERATE", "/no/token/route")
    backend = await connected(vllm, tuned_url)
    assert bool((await ask(backend, [5], 1)).weight_versions) == (request.param == "token route")
    return backend


async def test_a_speculating_vllm_gives_raw_logprobs(tuned):
    answer = await ask(tuned, repetitive(), 16, top_logprobs=2)
    scored = await ask(tuned, repetitive() + answer.ids, 0, top_logprobs=2, score_prompt_from=len(repetitive()))
    scored.ids, scored.scores = answer.ids, scored.prompt_scores
    assert_same(answer, scored, 0.001)


@pytest.mark.parametrize("ids", [[9000], range(9000, 9600)], ids=["one", "many"])
async def test_a_bias_forces_tokens_on_a_speculating_vllm(tuned, ids):
    answer = await ask(tuned, repetitive(), 1, Sampling(logit_bias=dict.fromkeys(ids, 100)), top_logprobs=1)
    assert answer.ids[0] in ids
    assert answer.scores[0].logprob < -5


async def test_a_bias_bars_stop_ids_on_a_speculating_vllm(tuned):
    stop_ids = frozenset({(await ask(tuned, repetitive(), 4)).ids[-1], *tokenizer().end_ids})
    sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(stop_ids, -100))
    answer = await ask(tuned, repetitive(), 12, sampling, stop_ids=stop_ids)
    assert (len(answer.ids), stop_ids & set(answer.ids)) == (12, set())


@on_one_route
@pytest.mark.parametrize(
    ("param", "value"), [("min_p", 0.1), ("top_k", 5), ("logit_bias", {5: 3}), ("logit_bias", {5: -100})]
)
async def test_what_a_speculating_vllm_cannot_do_is_refused_by_name(tuned, param, value):
    with pytest.raises(RequestError, match=f"^{param}: .*speculatively"):
        await ask(tuned, [5], 1, Sampling(**{param: value}), stop_ids=tokenizer().end_ids)


async def test_a_top_k_of_one_is_served_as_greedy_by_a_speculating_vllm(tuned):
    constraint, sampling = Constraint("choice", '[" green apples"]'), Sampling(top_k=1)
    answer = await ask(tuned, repetitive(), 4, sampling, constraint=constraint)
    assert answer.ids == (await ask(tuned, repetitive(), 4, constraint=constraint)).ids


@pytest.mark.parametrize(("block_size", "on_gpu"), [(16, True), (128, False), (None, False)])
def test_only_a_vllm_that_shows_a_gpus_block_size_is_taken_to_have_one(block_size, on_gpu):
    metrics = f'vllm:cache_config_info{{a="1",block_size="{block_size}",hash_block_size="16"}} 1.0'
    assert checks.runs_on_gpu(metrics.encode()) == on_gpu


@pytest.mark.outside
@on_one_route
async def test_random_constraints_leave_a_speculating_vllm_well(tuned):
    served = 0
    for constraint, sampling in random_cases(seed=1, count=40, kinds={"choice", "json_schema", "regex"}):
        with suppress(RequestError):
            await ask(tuned, repetitive(), 5, sampling, constraint=constraint, stop_ids=tokenizer().end_ids)
            served += 1
    await tuned.probe()
    assert served > 5


async def test_a_reasoning_parser_does_not_delay_a_constraint(tuned):
    constraint = Constraint("json_schema", '{"const": {"a": "世"}}')
    answer = await ask(tuned, repetitive(), 60, constraint=constraint, stop_ids=tokenizer().end_ids, top_logprobs=0)
    assert json.loads(b"".join(map(tokenizer().token_bytes, answer.ids[:-1]))) == {"a": "世"}
    assert (len(answer.scores), answer.finish) == (len(answer.ids), "stop")


@on_one_route
async def test_a_sleeping_vllm_is_out_of_use_until_it_wakes(tuned, tuned_url):
    async with httpx.AsyncClient(base_url=tuned_url, timeout=60) as http:
        (await http.post("/sleep?level=0")).raise_for_status()
        try:
            for check in (tuned.probe, tuned.connect):
                with pytest.raises(EngineError, match="asleep"):
                    await check()
        finally:
            await http.post("/wake_up")
    await tuned.probe()


@on_one_route
async def test_an_answer_names_the_version_of_its_weights(tuned, tuned_url):
    async with httpx.AsyncClient(base_url=tuned_url, timeout=60) as http:
        (await http.post("/update_weight_version", json={"new_version": "step-7"})).raise_for_status()
    assert (await ask(tuned, [5], 2)).weight_versions == ["step-7"]


async def test_a_full_queue_is_overload(tuned):
    async with AsyncExitStack() as streams:
        for _ in range(QUEUE):
            steps = tuned.generate(TokenRequest(prompt=[5], max_tokens=2000))
            await anext(await streams.enter_async_context(aclosing(steps)))
        with pytest.raises(OverloadedError):
            await ask(tuned, [5], 1)
