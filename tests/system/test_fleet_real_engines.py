"""A real engine is killed, paused, crowded or damaged, and the client cannot tell."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import jsonschema
import numpy as np
import pytest

from tests.gateway.fleet.clients import completion_request, config, fold
from tests.support.engines import QUIET_THREADS, gguf_file, llama_server, model_folder
from tests.support.gateway import gateway, wait_for

pytestmark = pytest.mark.slow


def stream(server, request, interrupt=lambda: None):
    lines = []
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        for line in filter(None, response.iter_lines()):
            lines.append(line)
            if len(lines) == 5:
                interrupt()
    return fold(lines)


@pytest.mark.parametrize(
    ("backup", "prompt", "fields"),
    [
        ("llama-server", "The three primary colours are", {"n": 2}),
        ("llama-server", "你好世界，你好世界，你好", {}),
        ("transformers", "1, 2, 3, 4,", {"stop": ", 13", "max_tokens": 60}),
    ],
)
def test_greedy_text_survives_the_death_of_its_engine(llama_server_url, backup, prompt, fields):
    request = completion_request(prompt, **{"max_tokens": 32, **fields})
    second = {"url": llama_server_url} if backup == "llama-server" else {"options": {"dtype": "float32"}}
    with llama_server(slots=2, context_length=256) as doomed:
        replicas = [
            {"backend": "llama-server", "name": "doomed", "url": doomed.url},
            {"backend": backup, "tier": 1, **second},
        ]
        settings = config(replicas, health={"interval": 600})
        settings["models"][0]["source"] = str(model_folder())
        with gateway(config=settings, env=os.environ | QUIET_THREADS) as server:
            undisturbed, usage = stream(server, request)
            disturbed, disturbed_usage = stream(server, request, doomed.process.kill)
            assert "failed a request" in server.output

    for whole, moved in zip(undisturbed, disturbed, strict=True):
        assert (moved.text, moved.ids, moved.finishes) == (whole.text, whole.ids, whole.finishes)
        assert moved.finishes == ["stop" if "stop" in fields else "length"]
        assert moved.logprobs == pytest.approx(whole.logprobs, abs=0.02)
    assert disturbed_usage["total_tokens"] == usage["total_tokens"]


def real(replicas, **fleet):
    settings = config(replicas, **fleet)
    settings["models"][0]["source"] = str(model_folder())
    return gateway(config=settings, env=os.environ | QUIET_THREADS)


@pytest.mark.parametrize(
    ("backend", "fields"),
    [("llama-server", {}), ("transformers", {"temperature": 1, "seed": 5, "frequency_penalty": 0.5})],
)
def test_a_paused_answer_equals_its_undisturbed_run(llama_server_url, backend, fields):
    request = completion_request("The three primary colours are", 32, service_tier="flex", **fields)
    place = {"url": llama_server_url} if backend == "llama-server" else {}
    with real([{"backend": backend, "max_concurrency": 1, **place}]) as server:
        [whole], usage = stream(server, request)
        [paused], paused_usage = stream(server, request, lambda: stream(server, completion_request("Hello", 3)))
        assert 'reason="priority"} 1.0' in server.http.get("/metrics").text
    assert (paused.text, paused.ids, paused.finishes) == (whole.text, whole.ids, whole.finishes)
    assert paused.logprobs == pytest.approx(whole.logprobs, abs=0.02)
    assert paused_usage["total_tokens"] == usage["total_tokens"]


def test_a_stream_under_a_schema_is_finished_by_another_remote_engine(llama_server_url):
    fields = {
        "city": {"type": "string", "maxLength": 20},
        "kind": {"enum": ["port", "capital"]},
        "old": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    request = completion_request("Paris, as JSON: ", 80, response_format=response_format)
    with llama_server(slots=2, context_length=256) as doomed:
        urls = [doomed.url, llama_server_url]
        with real([{"backend": "llama-server", "url": url, "tier": tier} for tier, url in enumerate(urls)]) as server:
            [moved], _ = stream(server, request, doomed.process.kill)
            assert "failed a request" in server.output
    jsonschema.validate(json.loads(moved.text), schema)
    assert moved.finishes == ["stop"]
    assert len(moved.logprobs) == len(moved.ids)


def test_answers_that_together_outgrow_a_shared_cache_wait_for_each_other():
    requests = [completion_request([number] + [198, 100] * 60, 100, ignore_eos=True) for number in range(300, 304)]
    with (
        llama_server("--kv-unified", gguf=gguf_file("q8_0"), context_length=128) as engine,
        real([{"backend": "llama-server", "url": engine.url}]) as server,
        ThreadPoolExecutor() as threads,
    ):
        answers = list(threads.map(lambda request: stream(server, request), requests))
        status = server.http.get("/status").json()["models"][0]["replicas"][0]
        assert "its cache is full" in server.output
    assert [len(choice.ids) for [choice], _ in answers] == [100] * 4
    assert status["state"] == "up"


def damaged(folder):
    """The test model with one matrix of one layer shuffled."""
    path = shutil.copy(gguf_file(), folder)
    [tensor] = [each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.11.ffn_down.weight"]
    np.random.default_rng(0).shuffle(tensor.data)
    return path


def test_of_three_engines_the_one_with_damaged_weights_is_out(llama_server_url, tmp_path):
    with llama_server(gguf=damaged(tmp_path), context_length=256) as broken:
        replicas = [
            {"backend": "llama-server", "name": "broken", "url": broken.url},
            {"backend": "llama-server", "name": "sound", "url": llama_server_url},
            {"backend": "transformers", "name": "rounded", "options": {"dtype": "bfloat16"}},
        ]
        with real(replicas) as server:

            def statuses():
                return {each["name"]: each for each in server.http.get("/status").json()["models"][0]["replicas"]}

            wait_for(
                lambda: (
                    [each["state"] for each in statuses().values()].count("up") == 2 and statuses()["broken"]["wrong"]
                )
            )
            found = statuses()
    assert {name: status["state"] for name, status in found.items()} == {
        "broken": "down",
        "sound": "up",
        "rounded": "up",
    }
    assert found["broken"]["last_failure"]["cause"].startswith("wrong answers")
