"""Real models that are loaded when they are asked for, and remote ones that scale from zero."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import httpx
import openai
import psutil
import pytest

import tokenway
from tests.support.children import CHAT, STORY, engines_of, metric, says, states, streamed, wait_until_gone
from tests.support.engines import EMBEDDING_MODEL, RERANK_MODEL, free_port, gguf_file, model_folder
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, model_on, wait_for, write_config
from tests.support.vision import QUESTION, circle, data_url
from tests.support.vision_gguf import vision_gguf
from tests.system.test_engine_processes import model

pytestmark = pytest.mark.slow

MIB = 2**20


def test_five_models_take_turns_in_a_budget_that_holds_two(tmp_path):
    sources = {
        "chat.gguf": gguf_file("q8_0"),
        "other-chat.gguf": gguf_file("q4_0"),
        "embedder": model_folder(EMBEDDING_MODEL),
        "reranker": model_folder(RERANK_MODEL),
        "sees": vision_gguf()[0].parent,
    }
    for name, source in sources.items():
        (tmp_path / name).symlink_to(source)
    sees = f"sees/{vision_gguf()[0].stem}"
    picture = [{"type": "image_url", "image_url": {"url": data_url(circle("red"))}}, {"type": "text", "text": QUESTION}]
    asks = [
        (CHAT, {"model": "chat", **STORY}),
        ("/v1/embeddings", {"model": "embedder", "input": "Cats eat fish."}),
        (CHAT, {"model": sees, "messages": [{"role": "user", "content": picture}], "max_tokens": 4}),
        ("/v1/rerank", {"model": "reranker", "query": "What do cats eat?", "documents": ["Fish.", "Rates rose."]}),
        (CHAT, {"model": "other-chat", **STORY}),
    ]
    budget = 1650
    with gateway(tmp_path, "--memory-budget", f"{budget}MiB", "--unload-after", 4) as running:
        process = psutil.Process(running.process.pid)
        at_start = process.memory_info().rss
        cards = running.http.get("/v1/models").json()["data"]
        assert {card["id"]: (card["task"], card["input_modalities"][-1]) for card in cards} == {
            "chat": ("generate", "text"),
            "other-chat": ("generate", "text"),
            "embedder": ("embed", "text"),
            "reranker": ("rerank", "text"),
            sees: ("generate", "image"),
        }
        assert running.http.post("/tokenize", json={"model": "chat", "prompt": "Hi"}).is_success
        assert running.http.post(CHAT, json={"model": "embedder", **STORY}).status_code == 400
        assert not process.children()

        def ask(path_and_body):
            return running.http.post(path_and_body[0], json=path_and_body[1])

        most_engines = most_bytes = 0
        with ThreadPoolExecutor(12) as pool:
            work = pool.submit(lambda: [*map(ask, asks), *pool.map(ask, asks * 2)])
            while not work.done():
                with suppress(psutil.Error):
                    engines = engines_of(running)
                    most_bytes = max(most_bytes, sum(engine.memory_info().rss for engine in engines))
                    most_engines = max(most_engines, len(engines))
                time.sleep(0.1)
        assert [reply.text for reply in work.result() if not reply.is_success] == []
        assert most_engines >= 2
        assert most_bytes < budget * MIB
        assert metric(running, 'model_unloads_total{model="embedder",reason="room"}') >= 1
        wait_for(lambda: not process.children(), "every model to be unloaded")
        assert process.memory_info().rss - at_start < 30 * MIB
        assert running.http.get("/ready").is_success
        assert metric(running, "model_up") == metric(running, "model_idle") == 5


@pytest.mark.parametrize("workers", [1, 2])
def test_loads_reloads_crashes_and_clients_that_leave_end_with_no_request_hung_and_no_child_left(workers):
    rng = random.Random(workers)
    files = [gguf_file("q8_0"), gguf_file("q4_0")]
    stays = {"a": 0, "b": 0.3, "c": 2}

    def config():
        models = [model(rng.choice(files), name, unload_after=seconds) for name, seconds in stays.items()]
        return {"models": models, "server": {"memory_budget": "800MiB", "workers": workers}}

    def client(seed):
        rng = random.Random(seed)
        answered = 0
        for _ in range(8):
            body = {"model": rng.choice("abc"), **STORY, "max_tokens": 8, "stream": rng.random() < 0.5}
            leaves = rng.random() < 0.3
            try:
                reply = httpx.post(running.url + CHAT, json=body, timeout=rng.random() if leaves else 200, verify=False)
            except httpx.TimeoutException:
                assert leaves
            else:
                is_answered = reply.is_success and '"error"' not in reply.text
                assert is_answered or "engine_failed" in reply.text or "no_healthy_replica" in reply.text
                answered += is_answered
        return answered

    with gateway(config=config()) as running, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        seen = set()
        while not all(each.done() for each in clients):
            time.sleep(rng.uniform(1, 4))
            seen.update(engines := engines_of(running))
            if rng.random() < 0.5:
                running.rewrite(config())
            elif engines:
                with suppress(psutil.NoSuchProcess):
                    rng.choice(engines).kill()
        assert sum(each.result() for each in clients) >= 12
        wait_for(lambda: all(running.http.post(CHAT, json={"model": name, **STORY}).is_success for name in stays))
        wait_for(lambda: not engines_of(running), "every model to be unloaded")
        wait_until_gone(seen)
        wait_for(lambda: metric(running, "queued_requests") == metric(running, "running_requests") == 0)
        assert "Traceback" not in running.output


def test_a_first_download_leaves_the_json_log_json(tmp_path):
    with gateway(EMBEDDING_MODEL, RERANK_MODEL, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}) as running:
        assert not list(tmp_path.rglob("*.safetensors"))
        assert running.http.post("/v1/embeddings", json={"model": EMBEDDING_MODEL, "input": "Hi"}).is_success
        assert len(list(tmp_path.rglob("*.safetensors"))) == 1
        logged = [line for line in running.output.splitlines() if not line.startswith("Serving on")]
        assert all(json.loads(line)["level"] for line in logged)


def test_the_python_api_loads_on_demand_in_its_own_process(tmp_path):
    children = psutil.Process().children()
    with tokenway.load(config=write_config(tmp_path, {"models": [model(gguf_file("q8_0"), unload_after=0)]})) as client:
        whole = client.chat(STORY["messages"], temperature=0, max_tokens=4).choices[0].message.content
        chunks = client.chat(STORY["messages"], temperature=0, max_tokens=4, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert psutil.Process().children() == children


@pytest.fixture
def absent():
    """A gateway whose model has no replica, and the port at which one may appear."""
    port = free_port()
    fleet = {"health": {"interval": 0.1}, "queue": {"outage_timeout": 0.1}}
    entry = model_on(f"http://127.0.0.1:{port}", scale_from_zero=True, fleet=fleet)
    with gateway(config={"models": [entry], "clients": {"keep_alive_interval": 0.1}}) as running:
        yield running, port


def test_requests_wait_for_a_model_that_is_scaled_to_zero_and_count_as_demand(absent):
    running, port = absent
    for _ in range(2):
        wait_for(lambda: states(running) == {"m": ["idle"]})
        assert running.http.get("/ready").is_success
        assert [metric(running, name) for name in ("model_up", "replica_idle", "ejections_total")] == [1, 1, 0]
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(says, running.http), pool.submit(streamed, running.http)]
            wait_for(lambda: metric(running, "queued_requests") == 2)
            time.sleep(0.5)  # well past the outage's timeout
            with fake_vllm_process(port=port):
                assert answers[0].result() == answers[1].result()
    assert [line for line in running.output.splitlines() if '"warning"' in line and "tokenway.fleet" in line] == []


def test_a_stream_is_kept_alive_while_it_waits_and_the_sdks_read_a_refusal_that_comes_after_that(absent):
    running, port = absent
    too_long = [{"role": "user", "content": "word " * 20_000}]
    ours = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0)
    theirs = anthropic.Anthropic(base_url=running.url, api_key="none", max_retries=0)
    with ours, theirs, running.http.stream("POST", CHAT, json={"model": "m", **STORY, "stream": True}) as reply:
        streams = [
            ours.chat.completions.create(model="m", messages=too_long, stream=True),
            ours.responses.create(model="m", input=too_long, stream=True),
            theirs.messages.create(model="m", messages=too_long, max_tokens=5, stream=True),
        ]
        lines = reply.iter_lines()
        assert next(lines) == ": keep-alive"
        with fake_vllm_process(port=port):
            *_, last, _ = (line for line in lines if line.startswith("data:"))
            assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length"
            for stream in streams:
                with pytest.raises((openai.APIError, anthropic.APIError), match=r"context length|too long"):
                    list(stream)
