"""Supervision, with the fake in vLLM's place. test_embeddings.py has the adapter start a real one."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.reference import tokenizer
from tests.backends.remote.scripted import eventually, spec_for
from tests.support.children import says, states
from tests.support.engines import is_healthy, tokenizer_folder
from tests.support.fake_vllm import continuation
from tests.support.gateway import gateway, wait_for
from tokenway.backends.contract import ask
from tokenway.backends.interface import EngineError, SetupError
from tokenway.backends.remote.vllm import create

pytestmark = pytest.mark.slow

SERVER = """
import os, runpy, sys
port = sys.argv[-1]
with open({record!r}, "w") as record:
    record.write(f"{{os.getpid()}} {{port}} {{' '.join(sys.argv[1:])}}")
if "--crash" in sys.argv:
    sys.exit(1)
sys.argv[1:] = ["--port", port, "--api-key=" + os.environ["VLLM_API_KEY"]]
runpy.run_module("tests.support.fake_vllm", run_name="__main__")
"""
GATEWAY = """
import asyncio
from tests.backends.reference import tokenizer
from tests.backends.remote.scripted import spec_for
from tokenway.backends.remote.vllm import create

async def main():
    backend = create(spec_for(None, tokenizer()))
    await backend.connect()
    print("ready", flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Puts the fake on the path under vLLM's name. Gives the pid, port and arguments of its latest start."""
    record, module = tmp_path / "record", tmp_path / "vllm/entrypoints/launchers/api_server/entry.py"
    module.parent.mkdir(parents=True)
    module.write_text(SERVER.format(record=str(record)))
    (tmp_path / "vllm/__init__.py").touch()
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])]), prepend=os.pathsep
    )
    monkeypatch.syspath_prepend(tmp_path)

    def read():
        pid, port, args = record.read_text().split(" ", 2)
        return int(pid), int(port), args

    return read


async def test_it_is_started_restarted_and_stopped(started):
    backend = create(spec_for(None, tokenizer(), options={"context_length": "512", "args": "--seed 1"}))
    assert backend.in_process
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(backend.connect(), 0.1)
        await backend.connect()
        pid, port, args = started()
        assert "--max-model-len 512 --seed 1" in args
        await backend.connect()
        assert started()[0] == pid

        os.kill(pid, signal.SIGKILL)
        with pytest.raises(EngineError):
            await ask(backend, [5], 3)
        await backend.connect()
        assert (await ask(backend, [5], 3)).ids == continuation([5], 3)
    finally:
        await backend.close()
    assert not is_healthy(port)


async def test_it_stops_when_the_gateway_is_killed(started):
    with subprocess.Popen([sys.executable, "-c", GATEWAY], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"ready\n"
            assert is_healthy(started()[1])
        finally:
            parent.kill()
    await eventually(lambda: not is_healthy(started()[1]))


@pytest.mark.parametrize("workers", [1, 2])
def test_it_is_loaded_on_demand_and_workers_share_it(started, workers):
    flags = ("--name", "m", "--backend", "vllm", "--unload-after", 1, "--workers", workers)
    with gateway(tokenizer_folder(), *flags, env=os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1"}) as running:
        assert states(running) == {"m": ["idle"]}
        running.http.headers["connection"] = "close"
        pids = set()
        for _ in range(2):
            for _ in range(6):
                assert says(running.http)
                pids.add(started()[0])
            wait_for(lambda: not is_healthy(started()[1]), "vLLM to be unloaded")
        assert len(pids) == 2


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"args": ["--crash"]}, "exited while starting"),
        ({"python": "no-such-python"}, "extra"),
        ({"threads": 2}, "unknown field `threads`"),
    ],
)
async def test_a_start_that_cannot_work_says_why(started, options, remedy):
    with pytest.raises(SetupError, match=remedy):
        await create(spec_for(None, options=options)).connect()
