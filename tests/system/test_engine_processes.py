"""Real embedded engines as the gateway's children: they crash, hang, and have their files changed under them."""

import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.children import CHAT, STORY, engines_of, metric, says, states, streamed, wait_until_gone
from tests.support.engines import gguf_file, model_folder
from tests.support.gateway import gateway, wait_for

pytestmark = pytest.mark.slow

SMALL = {"context_length": 512, "cache_tokens": 1024, "draft_tokens": 0}
QUICK = {"health": {"interval": 0.2, "timeout": 1, "backoff": 0.1, "max_backoff": 1}}
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 80, "maxLength": 100}}}
UNDER_SCHEMA = {
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": SCHEMA | {"required": ["story"]}},
    },
    "max_tokens": 100,
}
# Has every forward pass of the engine's process fail or hang, once a file with its pid says which.
FAULTS = """
import os, sys, time
from pathlib import Path

if "tokenway.backends.local.child.host" in sys.orig_argv:
    from tokenway.backends.local.model import Model

    def pick(self, *args, pick=Model.pick):
        order = Path(__file__).with_name(str(os.getpid()))
        if order.exists():
            time.sleep(3600 if order.read_text() == "hang" else 0)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return pick(self, *args)

    Model.pick = pick
"""


def model(source, name="m", backend="llama-cpp", replica=(), **fields):
    replicas = [{"backend": backend, "options": SMALL, **dict(replica)}]
    return {"name": name, "source": str(source), "replicas": replicas, "fleet": QUICK, **fields}


def copy_of(precision, path):
    return Path(shutil.copy(gguf_file(precision), path))


def first_logprob(running):
    """It tells one quantization from another."""
    reply = running.http.post(CHAT, json={"model": "m", **STORY, "max_tokens": 1, "logprobs": True})
    return round(reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"], 2) if reply.is_success else None


def reloaded(running, change):
    before = metric(running, "config_reloads_total")
    change()
    wait_for(lambda: metric(running, "config_reloads_total") > before, "the reload")
    return running.http.get("/status").json()["last_reload"]["taken"]


def test_a_lone_engine_that_is_killed_gives_the_undisturbed_answer():
    config = {"models": [model(model_folder(), backend="transformers")]}
    with gateway(config=config) as running:
        for fields in ({"temperature": 1, "seed": 7, "frequency_penalty": 0.5}, UNDER_SCHEMA):
            undisturbed = streamed(running.http, **fields)
            (engine,) = engines_of(running)
            assert streamed(running.http, engine.kill, **fields) == undisturbed
        assert metric(running, "failovers_total") == 2
        assert "ended by SIGKILL" in running.output
        assert "torch" not in Path(f"/proc/{running.process.pid}/maps").read_text()
        logged = [line for line in running.output.splitlines() if not line.startswith("Serving on")]
        assert all(json.loads(line)["level"] for line in logged)


@pytest.mark.parametrize("fault", ["fail", "hang", "stop"])
def test_an_engine_that_fails_for_good_or_hangs_is_started_again(tmp_path, fault):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    timeouts = {"between_tokens": 3, "first_token": 10}
    config = {"models": [model(gguf_file(), fleet=QUICK | {"timeouts": timeouts})]}
    with gateway(config=config, env=os.environ | {"PYTHONPATH": path}) as running:
        undisturbed = streamed(running.http)
        (engine,) = engines_of(running)
        disturb = engine.suspend if fault == "stop" else lambda: (tmp_path / str(engine.pid)).write_text(fault)
        assert streamed(running.http, disturb) == undisturbed
        wait_until_gone([engine])
        assert metric(running, "ejections_total") == 1


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_share_one_engine_which_ends_with_the_gateway(tmp_path, workers, ending):
    config = {"models": [model(gguf_file())]}
    with gateway("--workers", workers, config=config, env=os.environ | {"TMPDIR": str(tmp_path)}) as running:
        one_shot = httpx.Client(base_url=running.url, headers={"connection": "close"}, timeout=60, trust_env=False)
        with one_shot as http:
            undisturbed = says(http)
            (engine,) = engines_of(running)
            assert streamed(http, engine.kill) == undisturbed
            assert {says(http, max_tokens=1) for _ in range(12)} == {says(http, max_tokens=1)}
        assert len(engines_of(running)) == 1
        everyone = psutil.Process(running.process.pid).children(recursive=True)
        running.process.send_signal(ending)
        wait_until_gone(everyone)
        assert not list(tmp_path.glob("tokenway-engine-*"))


def clients_of_two_workers(running, stack):
    by_pid = {}

    def connect_to_both():
        client = stack.enter_context(httpx.Client(base_url=running.url, trust_env=False, verify=False, timeout=120))
        by_pid.setdefault(client.get("/status").json()["process"]["pid"], client)
        return len(by_pid) == 2

    wait_for(connect_to_both)
    return by_pid.values()


def test_a_worker_joins_an_engine_that_is_full_of_anothers_work_and_leaves_it_running(tmp_path):
    served = copy_of("q8_0", tmp_path / "m.gguf")
    one_slot = {"options": SMALL | {"max_concurrency": 1}}
    fleet = QUICK | {"timeouts": {"first_token": 2, "prefill_rate": 1000}}
    config = {"models": [model(served, replica=one_slot, unload_after=60, fleet=fleet)]}
    with gateway("--workers", 2, config=config) as running, ExitStack() as stack:
        first, second = clients_of_two_workers(running, stack)
        undisturbed = says(first)
        engines = engines_of(running)
        copy_of("q4_0", tmp_path / "new.gguf").replace(served)
        endless = {"model": "m", **STORY, "max_tokens": 450, "ignore_eos": True, "stream": True}
        with ThreadPoolExecutor() as pool:
            with first.stream("POST", CHAT, json=endless) as reply:
                lines = reply.iter_lines()
                next(lines)
                waiting = pool.submit(says, second)
                time.sleep(3)  # longer than an engine may be silent
            assert waiting.result() == undisturbed
        assert engines_of(running) == engines


@pytest.mark.parametrize(("names", "spin_counts"), [("a", [None]), ("ab", ["100", "100"])])
def test_engines_that_share_the_cores_do_not_spin_against_each_other(names, spin_counts):
    unset = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    with gateway(config={"models": [model(gguf_file("q8_0"), name) for name in names]}, env=env) as running:
        assert [engine.environ().get("GOMP_SPINCOUNT") for engine in engines_of(running)] == spin_counts


def test_copying_over_a_served_file_harms_that_model_alone_and_brings_the_new_weights(tmp_path):
    served = copy_of("q8_0", tmp_path / "m.gguf")
    with gateway(config={"models": [model(served), model(gguf_file("q4_0"), "other")]}) as running:
        old = first_logprob(running)
        os.truncate(served, 1000)
        assert running.http.post(CHAT, json={"model": "m", **STORY}).status_code == 503
        assert says(running.http, "other")
        assert states(running) == {"m": ["down"], "other": ["up"]}
        shutil.copy(gguf_file("q4_0"), served)
        assert wait_for(lambda: first_logprob(running), "the new weights") != old


def test_new_weights_must_make_a_token_before_they_replace_the_old(tmp_path):
    damaged = copy_of("q8_0", tmp_path / "damaged.gguf")
    half = damaged.stat().st_size // 2
    with damaged.open("r+b") as file:
        file.seek(half)
        file.write(random.Random(0).randbytes(half))
    no_layers = tmp_path / "no-layers.gguf"
    key = b"llama.block_count\4\0\0\0"
    no_layers.write_bytes(gguf_file("q8_0").read_bytes().replace(key + b"\x1e", key + b"\0"))
    with gateway(config={"models": [model(gguf_file("q8_0"))]}) as running:
        before, engines = says(running.http), engines_of(running)
        for source in (damaged, no_layers):
            assert not reloaded(running, lambda source=source: running.rewrite({"models": [model(source)]}))
            assert says(running.http) == before
            assert engines_of(running) == engines


@pytest.mark.parametrize("how", ["SIGHUP", "label", "next load"])
def test_a_file_that_is_replaced_is_loaded_anew(tmp_path, how):
    served = copy_of("q8_0", tmp_path / "m.gguf")
    stays = {"unload_after": 0} if how == "next load" else {}
    with gateway(config={"models": [model(served, replica={"checkpoint": "v1"}, **stays)]}) as running:
        old = first_logprob(running)
        copy_of("q4_0", tmp_path / "new.gguf").replace(served)
        if how == "SIGHUP":
            assert reloaded(running, lambda: running.process.send_signal(signal.SIGHUP))
        elif how == "label":
            assert reloaded(running, lambda: running.rewrite({"models": [model(served, replica={"checkpoint": "v2"})]}))
        else:
            wait_for(lambda: not engines_of(running))
        assert first_logprob(running) not in (old, None)


def test_models_that_cannot_be_opened_at_start_leave_the_others_serving(tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(gguf_file("q8_0").read_bytes()[:50_000_000])
    models = [model(cut), model(gguf_file("q8_0"), "good"), model(tmp_path, "empty", "transformers")]
    with gateway(config={"models": models}) as running:
        assert says(running.http, "good")
        refusal = running.http.post(CHAT, json={"model": "m", **STORY})
        assert refusal.status_code == 503
        assert str(tmp_path) not in refusal.text
        assert running.http.get("/status").json()["unopened_models"] == ["m", "empty"]
        assert 'tokenway_model_up{model="m"} 0.0' in running.http.get("/metrics").text
        assert "cut short" in running.output
        shutil.copy(gguf_file("q8_0"), cut)
        wait_for(lambda: first_logprob(running), "the mended model")
