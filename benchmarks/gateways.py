"""The contestants in front of the fake engine, and how each is started."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import yaml
from msgspec import Struct

from benchmarks.figures import OURS
from benchmarks.load import API_KEY, Load, Station, send, session, set_pace
from benchmarks.processes import ProcessTree
from benchmarks.replies import check
from benchmarks.upstream import Pace
from tests.support.engines import MODEL, free_port
from tests.support.gateway import TOKENWAY
from tests.support.tools import python_env

LITELLM, FLOOR, ROUTER, SMG = "LiteLLM", "the floor", "vllm-router", "SMG"
REQUIREMENTS = {LITELLM: "litellm[proxy]==1.108.22", ROUTER: "vllm-router==0.1.17", SMG: "smg==1.13.0"}
START_SECONDS = 180
MOST_STREAMS = 4096
GREETING = Load(clients=1, requests=1, tokens=1, pace=Pace(0.0), stream=False)


class Launch(Struct, frozen=True):
    command: list[str | Path]
    environment: dict[str, str] = {}


Recipe = Callable[[int, str, Path], Launch]  # from a port, the upstream's URL and a folder for its config


def tokenway(port: int, upstream: str, folder: Path, replicas: int = 1) -> Launch:
    replica = {"backend": "vllm", "url": upstream, "max_concurrency": MOST_STREAMS}
    model = {"name": MODEL, "replicas": [{"name": f"replica-{i}", **replica} for i in range(replicas)]}
    return configured(port, folder, [model])


def configured(
    port: int, folder: Path, models: Sequence[object], *other_keys: str, others: dict | None = None, **sections: object
) -> Launch:
    """`others` are settings for the other keys, and `sections` go over those of the config."""
    keys = [{"name": "key-0", "key": API_KEY, "admin": True}]
    keys += [{"name": f"key-{i}", "key": key, **(others or {})} for i, key in enumerate(other_keys, 1)]
    config = {"version": 1, "models": models, "keys": keys, **sections}
    return Launch([TOKENWAY, "serve", "--config", _write(folder, config), "--port", str(port)])


def litellm(port: int, upstream: str, folder: Path) -> Launch:
    engine = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": engine}],
        "litellm_settings": {"disable_hf_tokenizer_download": True},
        "general_settings": {"master_key": API_KEY},
    }
    program = python_env("litellm", REQUIREMENTS[LITELLM]).with_name("litellm")
    command: list[str | Path] = [program, "--config", _write(folder, config), "--host", "127.0.0.1", f"--port={port}"]
    fetches = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in fetches}
    environment |= {"LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    environment |= dict.fromkeys(["AIOHTTP_CONNECTOR_LIMIT", "AIOHTTP_CONNECTOR_LIMIT_PER_HOST"], str(MOST_STREAMS))
    return Launch([*command, "--keepalive_timeout=650"], environment)


def floor(port: int, upstream: str, _: Path) -> Launch:
    return Launch([sys.executable, "-m", "benchmarks.floor", str(port), upstream])


def router(port: int, upstream: str, _: Path) -> Launch:
    program = python_env("vllm-router", REQUIREMENTS[ROUTER]).with_name("vllm-router")
    flags = ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    return Launch([program, *flags, "--worker-urls", upstream, "--log-level=warning"])


RECIPES: dict[str, Recipe] = {OURS: tokenway, LITELLM: litellm, FLOOR: floor, ROUTER: router}


@asynccontextmanager
async def started(recipe: Recipe, upstream: str) -> AsyncIterator[tuple[Station, float]]:
    """A contestant before the fake engine, and the seconds from its launch to its first right answer."""
    with _launched(recipe, upstream) as (station, process, began):
        if (answered := await _first_answer(station, process)) is None:
            raise _NotStartedError
        yield station, answered - began


@asynccontextmanager
async def serving(recipe: Recipe, upstream: str) -> AsyncIterator[tuple[str, ProcessTree]]:
    """The URL and the processes of a contestant before a real engine, once it answers."""
    with _launched(recipe, upstream) as (station, process, began):
        exchange = GREETING.exchange()
        async with session() as http:
            while exchange.status != 200:
                if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                    raise _NotStartedError
                await asyncio.sleep(0.2)
                await send(http, station.url, exchange)
        yield station.url, station.processes


class _NotStartedError(Exception):
    pass


@contextmanager
def _launched(recipe: Recipe, upstream: str) -> Iterator[tuple[Station, subprocess.Popen[bytes], float]]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        launch = recipe(port, upstream, Path(folder))
        began = time.monotonic()
        process = subprocess.Popen(
            launch.command, env=os.environ | launch.environment, stdout=output, stderr=output, process_group=0
        )
        try:
            yield Station(f"http://127.0.0.1:{port}", upstream, ProcessTree(process.pid)), process, began
        except _NotStartedError:
            raise RuntimeError(f"{launch.command[0]} did not start:\n{Path(output.name).read_text()[-4000:]}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


async def _first_answer(station: Station, process: subprocess.Popen[bytes]) -> float | None:
    deadline = time.monotonic() + START_SECONDS
    async with session() as http:
        await set_pace(http, station.upstream, GREETING.pace)
        while process.poll() is None and time.monotonic() < deadline:
            await send(http, station.url, exchange := GREETING.exchange())
            if exchange.status == 200:
                check(exchange)
                return exchange.reads[-1][0]
            await asyncio.sleep(0.02)
    return None


def _write(folder: Path, config: object) -> Path:
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path
