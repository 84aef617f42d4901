"""Workers share stored responses and limits, with no server beside them."""

import json
import os
import signal
from collections import Counter
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.gateway.edge.test_serving import ASK, COMPLETIONS, ENDLESS
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, model_on, wait_for

WORKERS = 3
KEYS = [
    {"name": "free", "key": "free", "admin": True},
    {"name": "rated", "key": "rated", "requests_per_minute": 2},
    {"name": "single", "key": "single", "max_concurrency": 1},
]


@pytest.fixture(scope="module")
def running():
    with (
        fake_vllm_process(0.01) as engine,
        gateway("--workers", WORKERS, config={"models": [model_on(engine.url)], "keys": KEYS}) as running,
    ):
        yield running


@pytest.fixture
def clients(running):
    """For each worker's pid, a client whose one connection is to that worker."""
    with ExitStack() as stack:

        def connect_to_all():
            client = stack.enter_context(httpx.Client(base_url=running.url, trust_env=False, verify=False, timeout=60))
            by_pid.setdefault(client.get("/status", headers={"x-api-key": "free"}).json()["process"]["pid"], client)
            return len(by_pid) == WORKERS

        by_pid = {}
        wait_for(connect_to_all, "a connection to each worker")
        yield by_pid


def status(client, key):
    return client.post(COMPLETIONS, json=ASK, headers={"x-api-key": key}).status_code


def test_a_conversation_goes_on_from_worker_to_worker(clients):
    previous, lengths = None, []
    for client in [*clients.values()] * 2:
        body = {"model": "m", "input": "Hi", "max_output_tokens": 2, "previous_response_id": previous}
        reply = client.post("/v1/responses", json=body, headers={"x-api-key": "free"}).raise_for_status().json()
        previous = reply["id"]
        lengths.append(reply["usage"]["input_tokens"])
    assert lengths == sorted(set(lengths))
    deletions = [it.delete(f"/v1/responses/{previous}", headers={"x-api-key": "free"}) for it in clients.values()]
    assert [reply.status_code for reply in deletions] == [200, 404, 404]


def test_a_rate_is_counted_over_all_workers(clients):
    assert Counter(status(client, "rated") for client in [*clients.values()] * 2) == {200: 2, 429: 4}


def test_a_slot_is_held_against_all_workers_and_is_freed_when_its_worker_dies(running, clients):
    (pid, holder), (_, other), _ = clients.items()
    with holder.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}, headers={"x-api-key": "single"}) as reply:
        lines = reply.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["choices"]
        assert status(other, "single") == 429
        assert psutil.Process(pid).ppid() == running.process.pid
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: status(other, "single") == 200, seconds=30)
