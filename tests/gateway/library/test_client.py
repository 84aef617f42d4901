"""`tokenway.load`, as a script or a notebook uses it."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tokenway
from tests.gateway.library.same_replies import CASES, over_http, through_api
from tests.support.engines import (
    EMBEDDING_MODEL,
    MODEL,
    free_port,
    gguf_file,
    llama_server,
    model_folder,
    shares_served,
    tokenizer_folder,
)
from tests.support.fake_vllm import continuation, fake_vllm_process
from tests.support.gateway import gateway, model_on, wait_for, write_config

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def paced():
    with fake_vllm_process(0.01) as engine:
        yield engine


def load(engine, loader=tokenway.load):
    return loader(tokenizer_folder(), name="m", backend=f"vllm={engine.url}")


def running_on(engine):
    return httpx.get(f"{engine.url}/stats", trust_env=False).json()["running"]


@pytest.mark.slow
@shares_served
def test_the_embedded_engine_gives_the_replies_of_http(served):
    with tokenway.load(MODEL, dtype="float32") as model:
        for method, fields in CASES:
            assert through_api(model, method, fields) == over_http(served.url, MODEL, method, fields)


@pytest.mark.slow
def test_embeddings_are_those_of_http():
    with llama_server("--embeddings", gguf=gguf_file("f32", EMBEDDING_MODEL), context_length=512) as engine:
        source, backend = model_folder(EMBEDDING_MODEL), f"llama-server={engine.url}"
        with gateway(source, "--embeddings", "--backend", backend) as running:
            theirs = running.http.post("/v1/embeddings", json={"model": str(source), "input": ["a cat"]}).json()
        with tokenway.load(source, embeddings=True, backend=backend) as model:
            assert model.embed(["a cat"]).data[0].embedding == pytest.approx(theirs["data"][0]["embedding"], abs=1e-6)


def test_a_reply_can_be_sent_back_and_has_none_for_what_it_lacks(fake_engine):
    with load(fake_engine) as model:
        first = model.chat(HI, max_tokens=3)
        message = first.choices[0].message
        second = model.chat([*HI, message, *HI], max_tokens=1, echo=True)
    assert (type(first), message.tool_calls, first.choices[0].logprobs) == (tokenway.ChatReply, None, None)
    assert message.content in second.prompt[0].text


async def test_both_clients_work_inside_a_running_loop(fake_engine):
    wanted, asked = continuation([5, 6], 4), {"max_tokens": 4, "return_token_ids": True}
    with load(fake_engine) as blocking:
        assert blocking.complete([5, 6], **asked).choices[0].token_ids == wanted
    async with load(fake_engine, tokenway.aload) as model:
        replies = await asyncio.gather(*(model.complete([5, 6], **asked) for _ in range(20)))
        chunks = [chunk async for chunk in await model.complete([5, 6], stream=True, **asked)]
    assert [reply.choices[0].token_ids for reply in replies] == [wanted] * 20
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids or ()] == wanted
    model = await load(fake_engine, tokenway.aload)
    assert (await model.chat(HI, max_tokens=1)).usage.completion_tokens == 1
    await model.close()


async def test_leaving_a_stream_or_cancelling_a_call_stops_the_engine(paced):
    with load(paced) as model:
        for _ in model.chat(HI, stream=True):
            assert running_on(paced) == 1
            break
        wait_for(lambda: running_on(paced) == 0, seconds=30)
    async with load(paced, tokenway.aload) as model:
        call = asyncio.create_task(model.chat(HI))
        await asyncio.to_thread(wait_for, lambda: running_on(paced))
        call.cancel()
        await asyncio.to_thread(wait_for, lambda: running_on(paced) == 0, seconds=30)


def test_closing_ends_running_calls_and_refuses_later_ones(paced):
    with ThreadPoolExecutor() as threads:
        with load(paced) as model:
            call, stream = threads.submit(model.chat, HI), model.chat(HI, stream=True)
            next(stream)
            wait_for(lambda: running_on(paced) == 2)
        for finish in (call.result, lambda: list(stream), lambda: model.chat(HI)):
            with pytest.raises(tokenway.UnavailableError, match="closed"):
                finish()
    model.close()


def test_errors_are_plain_exceptions_that_name_the_field(fake_engine):
    with load(fake_engine) as model:
        with pytest.raises(ValueError, match=r"^temperature: ") as raised:
            model.chat(HI, temperature=-1, stream=True)
        with pytest.raises(LookupError, match="Choose from: m"):
            model.chat(HI, model="other")
        with pytest.warns(UserWarning, match="temprature") as warned:
            model.chat(HI, max_tokens=1, temprature=0)
    assert (raised.value.param, warned[0].filename) == ("temperature", __file__)


def test_numpys_numbers_and_arrays_are_taken(fake_engine):
    asked = {"max_tokens": np.int64(2), "temperature": np.float32(0), "logit_bias": {np.int32(9): np.float64(0)}}
    with load(fake_engine) as model:
        for ids in np.array([5, 6]), [np.int64(5), np.uint8(6)]:
            assert model.complete(ids, return_token_ids=True, **asked).choices[0].token_ids == continuation([5, 6], 2)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("temperature", float("nan"), "must be finite"),
        ("top_p", np.float32("inf"), "must be finite"),
        ("logit_bias", {5: float("-inf")}, "must be finite"),
        ("stop", [object()], "JSON has no form"),
    ],
)
def test_a_value_that_json_cannot_hold_is_refused_by_name(fake_engine, name, value, cause):
    with load(fake_engine) as model, pytest.raises(tokenway.InvalidRequestError, match=f"^{name}: .*{cause}"):
        model.complete("a", **{name: value})


async def test_thousands_of_calls_at_once_wait_their_turn(fake_engine):
    async with load(fake_engine, tokenway.aload) as model:
        replies = await asyncio.gather(*(model.complete([5], max_tokens=1) for _ in range(3000)))
    assert {reply.usage.completion_tokens for reply in replies} == {1}


FORKING = """
import os, sys, tokenway
def load():
    return tokenway.load(sys.argv[1], backend=sys.argv[2])
model = load()
model.complete("a" * 10_000, max_tokens=1)
if os.fork() == 0:
    try:
        model.complete("a")
    except tokenway.UnavailableError as error:
        print(error, flush=True)
    model.close()
    print(load().complete("a" * 10_000, max_tokens=2).usage.completion_tokens, flush=True)
    os._exit(0)
os.wait()
print(model.complete("a", max_tokens=3).usage.completion_tokens)
"""


def test_a_forked_child_is_told_to_load_its_own_and_can(fake_engine):
    command = [sys.executable, "-c", FORKING, tokenizer_folder(), f"vllm={fake_engine.url}"]
    error, *counts = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.splitlines()
    assert ("forked from: load it in each process" in error, counts) == (True, ["2", "3"])


@pytest.mark.parametrize("stream", [False, True])
async def test_an_adjustment_is_a_warning_at_the_callers_line(fake_engine, stream):
    cut = [{"role": "user", "content": "cut \ud83d"}]
    with load(fake_engine) as model, pytest.warns(tokenway.AdjustmentWarning, match="messages: .*surrogate") as warned:
        model.chat(cut, max_tokens=1, stream=stream)
    async with load(fake_engine, tokenway.aload) as model:
        with pytest.warns(tokenway.AdjustmentWarning, match="verbosity") as warned_too:
            await model.chat(HI, max_tokens=1, verbosity="low", stream=stream)
    assert warned[0].filename == warned_too[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "nothing"}, tokenway.ConfigError, "choose from"),
        ({"options": {"treads": 2}}, tokenway.ConfigError, "threads"),
        ({"backend": f"vllm=http://127.0.0.1:{free_port()}"}, tokenway.UnavailableError, "cannot connect"),
        ({"port": 8000}, TypeError, "port"),
        ({"config": "a.yaml"}, TypeError, "either"),
    ],
    ids=range(5),
)
def test_a_model_that_cannot_be_loaded_says_why_and_leaves_no_thread(options, error, message):
    with pytest.raises(error, match=message):
        tokenway.load(tokenizer_folder(), **options)
    wait_for(lambda: "tokenway" not in [thread.name for thread in threading.enumerate()], seconds=30)


def test_a_config_gives_its_models_without_its_keys(fake_engine, tmp_path):
    models = [model_on(fake_engine.url, defaults={"max_tokens": 2}), model_on(fake_engine.url, name="n", aliases=["o"])]
    path = write_config(tmp_path, {"models": models, "keys": [{"name": "a", "key": {"env": "UNSET_BY_TEST"}}]})
    with tokenway.load(config=path) as client:
        assert client.chat(HI, model="m").usage.completion_tokens == 2
        assert client.chat(HI, model="o", max_tokens=1).model == "n"
        with pytest.raises(ValueError, match="model: this field is required"):
            client.chat(HI)


@pytest.mark.slow
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_the_weights_are_freed(closed):
    from transformers import PreTrainedModel

    def networks():
        return {weakref.ref(it) for it in gc.get_objects() if issubclass(type(it), PreTrainedModel)}

    before = networks()
    model = tokenway.load(model_folder(), options={"context_length": 256})
    model.chat(HI, max_tokens=1)
    loaded = networks() - before
    assert loaded
    if closed:
        model.close()
    else:
        del model
    wait_for(lambda: not any(network() for network in loaded), seconds=0 if closed else 30)


SCRIPT = """
import json, logging, signal, sys
def host():
    handlers = [str(signal.getsignal(number)) for number in signal.Signals]
    return [handlers, logging.root.handlers[:], logging.root.level, logging.getLogger("tokenway").level]
before = host()
import tokenway
imported = sorted({"tokenway.gateway", "torch", "tokenizers"} & sys.modules.keys())
model = tokenway.load(sys.argv[1], backend=sys.argv[2])
model.complete("a")
print(json.dumps([imported, host() == before, sorted({"torch", "uvicorn", "starlette"} & sys.modules.keys())]))
"""


def test_the_host_is_left_alone_and_may_exit_without_closing(fake_engine):
    command = [sys.executable, "-c", SCRIPT, tokenizer_folder(), f"vllm={fake_engine.url}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stderr, json.loads(done.stdout)) == ("", [[], True, []])
