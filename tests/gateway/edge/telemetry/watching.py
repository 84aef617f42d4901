"""A gateway on fake engines, its clients, and what it says about itself."""

import asyncio
import json
import threading
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import MODEL, tokenizer_folder
from tests.support.fake_vllm import fake_vllm
from tests.support.gateway import wait_for

KEYS = [{"name": "alice", "key": "secret-of-alice", "admin": True}, {"name": "bob", "key": "secret-of-bob"}]
FLEET = {"queue": {"outage_timeout": 0}, "health": {"interval": 0.2, "backoff": 0.1, "max_backoff": 0.1}}


@contextmanager
def engine(token_interval=0.0, **settings):
    """A fake vLLM on a thread of its own, so that a plain test can set its faults."""
    loop, running = asyncio.new_event_loop(), fake_vllm(token_interval, **settings)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        fake = asyncio.run_coroutine_threadsafe(running.__aenter__(), loop).result()
        fake.cut_streams = lambda: loop.call_soon_threadsafe(fake.drop_connections)
        _keep_headers(fake)
        try:
            yield fake
        finally:
            asyncio.run_coroutine_threadsafe(running.__aexit__(None, None, None), loop).result()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _keep_headers(fake):
    """In `fake.asked_with`. Its own `last_headers` may be a probe's."""
    handle = fake.handle

    def keeping(connection, path, headers, body):
        if path in fake.routes:
            fake.asked_with = headers
        handle(connection, path, headers, body)

    fake.handle = keeping


def config(engines, *, max_concurrency=None, checkpoint=None, **sections):
    """`engines` maps replica names to fakes."""
    replicas = [
        {"name": name, "backend": "vllm", "url": fake.url, "served_name": MODEL, "max_concurrency": max_concurrency}
        for name, fake in engines.items()
    ]
    replicas = [{**replica, "checkpoint": checkpoint} for replica in replicas]
    model = {
        "name": "chat",
        "aliases": ["alias"],
        "source": str(tokenizer_folder()),
        "replicas": replicas,
        "fleet": FLEET,
    }
    return {"models": [model], "keys": KEYS, **sections}


@contextmanager
def hanging_then_well():
    """Yields a config whose first choice is `b`, which passes its checks and hangs on any request, and then `a`."""
    with engine() as a, engine() as b:
        start = b.start
        b.start = lambda *request, counted: None if counted else start(*request, counted=False)
        settings = config({"a": a, "b": b})
        settings["models"][0]["replicas"][0]["tier"] = 1
        settings["models"][0]["fleet"] = FLEET | {"timeouts": {"first_token": 0.5, "prefill_rate": 1e6}}
        yield settings


def _request(text, key, headers, fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 8, **fields}
    return {"json": body, "headers": {"authorization": f"Bearer secret-of-{key}", **(headers or {})}, "timeout": 120}


def ask(server, text="Hello", *, key="alice", headers=None, **fields):
    """Each request has a connection of its own, so that they spread over workers."""
    with httpx.Client(trust_env=False, verify=False) as http:  # loading certificates is slow
        return http.post(f"{server.url}/v1/chat/completions", **_request(text, key, headers, fields))


@contextmanager
def stream(server, text="Hello", *, key="alice", headers=None, **fields):
    """Yields the events. Leaving the block hangs up."""
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    with (
        httpx.Client(trust_env=False, verify=False) as http,
        http.stream("POST", f"{server.url}/v1/chat/completions", **_request(text, key, headers, fields)) as reply,
    ):
        yield (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


class Page:
    def __init__(self, url):
        reply = httpx.get(
            f"{url}/metrics", headers={"x-api-key": KEYS[0]["key"]}, trust_env=False, verify=False, timeout=60
        )
        self.text = reply.raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name, **labels):
        """None if there is no such series."""
        found = [
            it.value for it in self.samples if it.name == f"tokenway_{name}" and labels.items() <= it.labels.items()
        ]
        return sum(found) if found else None

    @property
    def series(self):
        return {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}


def page_with(url, name, value, **labels):
    """A request is counted just after its reply is sent. The scrape that first shows an event may hold only part."""
    wait_for(lambda: Page(url).total(name, **labels) == value, f"{name}{labels} to be {value}", 60)
    return Page(url)
