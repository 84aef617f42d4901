"""A real process with clients that leave, stall or wait, and an operator who edits and stops it."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.engines import tokenizer_folder
from tests.support.fake_vllm import continuation, fake_vllm_process
from tests.support.gateway import gateway, model_on, wait_for
from tests.support.strict_stream import events

COMPLETIONS = "/v1/completions"
ASK = {"model": "m", "prompt": [5, 6, 7], "max_tokens": 2, "return_token_ids": True}
ENDLESS = ASK | {"max_tokens": 8000}


@pytest.fixture(scope="module")
def paced():
    with fake_vllm_process(0.02) as engine:
        yield engine


@pytest.fixture(scope="module")
def impatient(paced, fake_engine):
    models = [model_on(paced.url), model_on(fake_engine.url, name="fast")]
    with gateway(config={"models": models, "clients": {"keep_alive_interval": 0.2, "stall_timeout": 1}}) as running:
        yield running


def running_on(engine):
    return httpx.get(f"{engine.url}/stats", trust_env=False).json()["running"]


@contextmanager
def frozen(engine):
    engine.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        engine.process.send_signal(signal.SIGCONT)


@contextmanager
def raw_request(running, body, missing=0):
    data = json.dumps(body).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", running.port))
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data) + missing}\r\n\r\n"
        client.sendall(head.encode() + data)
        yield client


def streamed_ids(text):
    *chunks, done = events(text)
    assert done == "[DONE]"
    return [token for chunk in chunks for token in json.loads(chunk)["choices"][0].get("token_ids", [])]


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"n": 3}])
def test_a_client_that_leaves_cancels_the_engines_work(impatient, paced, more):
    with raw_request(impatient, ENDLESS | more):
        wait_for(lambda: running_on(paced) == more.get("n", 1))
    wait_for(lambda: running_on(paced) == 0, seconds=30)


def test_leaving_is_seen_after_a_body_so_large_that_reading_paused(impatient, paced):
    with raw_request(impatient, ENDLESS | {"user": "a" * 2**21}):
        wait_for(lambda: running_on(paced))
    wait_for(lambda: not running_on(paced), seconds=30)


def test_a_client_that_does_not_read_is_cut_off(impatient, fake_engine):
    before = impatient.output.count('"status":499')
    with raw_request(impatient, ENDLESS | {"model": "fast", "stream": True, "logprobs": 20, "n": 8}):
        wait_for(lambda: impatient.output.count('"status":499') > before)
        wait_for(lambda: running_on(fake_engine) == 0)


def test_a_body_that_stops_arriving_is_408(impatient):
    with raw_request(impatient, ASK, missing=1) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 408")


def test_a_quiet_stream_sends_comments_and_asks_not_to_be_buffered(impatient, paced):
    with frozen(paced), impatient.http.stream("POST", COMPLETIONS, json=ASK | {"stream": True}) as reply:
        parts = reply.iter_text()
        first = next(parts)
        paced.process.send_signal(signal.SIGCONT)
        text = first + "".join(parts)
    assert first.startswith(":")
    assert (reply.headers["x-accel-buffering"], streamed_ids(text)) == ("no", continuation(ASK["prompt"], 2))


def test_losing_the_only_engine_is_an_error_event_and_then_a_503():
    with fake_vllm_process(0.02) as engine:
        model = model_on(engine.url, fleet={"queue": {"outage_timeout": 0.1}})
        with gateway(config={"models": [model]}) as running:
            with running.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as reply:
                parts = reply.iter_text()
                text = next(parts)
                engine.process.kill()
                *chunks, last = map(json.loads, events(text + "".join(parts)))
            refusal = running.http.post(COMPLETIONS, json=ASK | {"stream": True})
            probes = [running.http.get(path).status_code for path in ("/health", "/ready")]
    assert last["error"]["type"] == "server_error"
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)
    assert (refusal.status_code, "retry-after" in refusal.headers, probes) == (503, True, [200, 503])
    assert str(engine.port) not in refusal.text + str(last)


def test_with_nothing_else_to_serve_start_up_waits_for_a_slow_engine(paced):
    model = model_on(paced.url, fleet={"timeouts": {"connect": 0.2}})
    thaw = threading.Timer(4, paced.process.send_signal, [signal.SIGCONT])
    with frozen(paced):
        thaw.start()
        with gateway(config={"models": [model]}) as running:
            assert running.http.post(COMPLETIONS, json=ASK).status_code == 200
    thaw.join()


def test_a_reload_changes_everything_but_the_running_stream(paced, fake_engine):
    def status(model="m", **headers):
        return running.http.post(COMPLETIONS, json=ASK | {"model": model}, headers=headers).status_code

    keys = [{"name": "a", "key": "k"}]
    with gateway(config={"models": [model_on(paced.url)]}) as running, ThreadPoolExecutor() as pool:
        stream = pool.submit(running.http.post, COMPLETIONS, json=ASK | {"stream": True, "max_tokens": 100})
        wait_for(lambda: running_on(paced))
        with frozen(paced):
            running.rewrite({"models": [model_on(fake_engine.url, name="new")], "keys": keys})
            wait_for(lambda: "reloaded" in running.output)
            assert not stream.done()
        assert streamed_ids(stream.result().text) == continuation(ASK["prompt"], 100)
        key = {"authorization": "Bearer k"}
        assert (status("new"), status("new", **key), status("m", **key)) == (401, 200, 404)

        running.rewrite({"models": [model_on(fake_engine.url, name="newer", tempalte="chatml")], "keys": keys})
        wait_for(lambda: "old config stays in force" in running.output)
        assert ("models[0].tempalte" in running.output, status("new", **key)) == (True, 200)
        running.process.send_signal(signal.SIGHUP)
        wait_for(lambda: running.output.count("old config stays in force") == 2)


def test_a_reload_that_fails_on_its_second_model_leaves_the_first_as_it_was(paced, fake_engine):
    with gateway(config={"models": [model_on(fake_engine.url)]}) as running:
        broken = model_on(name="second", replicas=[{"backend": "no-such-backend"}])
        running.rewrite({"models": [model_on(paced.url), broken]})
        wait_for(lambda: "old config stays in force" in running.output)
        with frozen(paced):
            assert running.http.post(COMPLETIONS, json=ASK, timeout=20).status_code == 200


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_sigterm_fails_readiness_takes_requests_for_a_while_and_lets_streams_finish(paced, workers):
    def fresh(method, path, **options):
        return httpx.request(method, running.url + path, trust_env=False, timeout=60, **options)

    config = {"models": [model_on(paced.url)], "server": {"drain_delay": 4, "workers": workers}}
    with gateway(config=config) as running, ThreadPoolExecutor() as pool:
        stream = pool.submit(fresh, "POST", COMPLETIONS, json=ASK | {"stream": True, "max_tokens": 300})
        wait_for(lambda: running_on(paced))
        running.process.terminate()
        wait_for(lambda: fresh("GET", "/ready").status_code == 503)
        assert fresh("POST", COMPLETIONS, json=ASK).status_code == 200
        assert streamed_ids(stream.result().text) == continuation(ASK["prompt"], 300)
        assert running.process.wait(60) == 0


def test_a_stream_that_outlasts_the_grace_period_ends_with_an_error(paced):
    config = {"models": [model_on(paced.url)], "server": {"drain_delay": 0, "grace_period": 0.3}}
    with gateway(config=config) as running, ThreadPoolExecutor() as pool:
        stream = pool.submit(running.http.post, COMPLETIONS, json=ENDLESS | {"stream": True})
        wait_for(lambda: running_on(paced))
        running.process.terminate()
        assert json.loads(events(stream.result().text)[-1])["error"]["code"] == "shutting_down"
        assert (running.process.wait(60), "Traceback" in running.output) == (0, False)


def test_a_worker_that_dies_is_replaced(fake_engine):
    def workers():
        pid = running.process.pid
        return set(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())

    with gateway("--workers", 2, config={"models": [model_on(fake_engine.url)]}) as running:
        victim = min(workers())
        os.kill(int(victim), signal.SIGKILL)
        wait_for(lambda: len(workers() - {victim}) == 2)
        assert running.http.post(COMPLETIONS, json=ASK).status_code == 200


def test_a_worker_that_replaces_one_takes_the_last_good_config(fake_engine):
    def workers():
        pid = running.process.pid
        return set(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())

    def status(key):
        with suppress(httpx.TransportError):
            return httpx.post(
                running.url + COMPLETIONS, json=ASK, headers={"x-api-key": key}, trust_env=False
            ).status_code

    models = [model_on(fake_engine.url)]
    with gateway("--workers", 2, config={"models": models, "keys": [{"name": "a", "key": "old"}]}) as running:
        running.rewrite({"models": models, "keys": [{"name": "a", "key": "new"}]})
        wait_for(lambda: running.output.count("reloaded") == 2)
        running.rewrite("version: [")
        for victim in workers():
            os.kill(int(victim), signal.SIGKILL)
        wait_for(lambda: running.output.count("being replaced") == 2 and status("new") == 200)
        assert status("old") == 401


def test_keys_gate_models_and_limits(fake_engine):
    config = {
        "models": [model_on(fake_engine.url, aliases=["alias"]), model_on(fake_engine.url, name="secret")],
        "keys": [{"name": "a", "key": "sesame", "models": ["m"], "requests_per_minute": 3}],
    }
    with gateway(config=config) as running:
        anonymous = [running.http.get(path).status_code for path in ("/v1/models", "/health", "/ready")]
        running.http.headers["authorization"] = "bearer sesame"
        listed = [card["id"] for card in running.http.get("/v1/models").json()["data"]]
        hidden, *allowed, refused = (
            running.http.post(COMPLETIONS, json=ASK | {"model": name}) for name in ("secret", "m", "alias", "m")
        )
    assert (anonymous, listed) == ([401, 200, 200], ["m", "alias"])
    assert (hidden.status_code, hidden.json()["error"]["message"].endswith("m, alias")) == (404, True)
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in allowed] == ["1", "0"]
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)


def test_cors_is_off_until_an_origin_is_configured(relay, fake_engine):
    def allowed(running, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return running.http.options(COMPLETIONS, headers=headers).headers.get("access-control-allow-origin")

    app = "https://app.example"
    with gateway(config={"models": [model_on(fake_engine.url)], "server": {"cors_origins": [app]}}) as running:
        assert [allowed(relay, app), allowed(running, app), allowed(running, app + "x")] == [None, app, None]


def test_the_one_line_form_takes_a_key_an_alias_and_a_template(fake_engine):
    flags = "--backend", f"vllm={fake_engine.url}", "--api-key", "k", "--alias", "m", "--template", "mistral"
    body = {"model": "m", "messages": [{"role": "user", "content": "but why?\n\n\n"}], "max_tokens": 1, "echo": True}
    with gateway(tokenizer_folder(), *flags) as running:
        assert running.output.splitlines()[-1].startswith(f"Serving on {running.url}")
        assert running.http.post("/v1/chat/completions", json=body).status_code == 401
        reply = running.http.post("/v1/chat/completions", json=body, headers={"x-api-key": "k"})
    assert reply.json()["prompt"][0]["text"] == "<|im_start|>[INST] but why?\n\n\n [/INST]"  # this model's BOS


def test_a_key_is_withdrawn_at_once_though_the_same_edit_adds_a_model_that_does_not_come(fake_engine, tmp_path):
    def status(key):
        return running.http.post(COMPLETIONS, json=ASK, headers={"x-api-key": key}).status_code

    keys = [{"name": name, "key": name} for name in "abc"]
    served, large = model_on(fake_engine.url), model_on(fake_engine.url, name="large", source="org/large")
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with gateway(config={"models": [served], "keys": keys}, env=env) as running:
            for withdrawn in (0, 1):
                running.rewrite({"models": [served, large], "keys": keys[withdrawn + 1 :]})
                wait_for(lambda: status(keys[withdrawn]["key"]) == 401)  # noqa: B023
            assert "large" not in running.output
            silent_hub.close()
            wait_for(lambda: "stays in force for the model large" in running.output)
            assert [*map(status, "abc")] == [401, 401, 200]
