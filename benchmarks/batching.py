"""`tokenway batch` beside a client that keeps `tokenway serve` full, and its memory on a long file."""

import asyncio
import os
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec import Raw

from benchmarks.contest import Settings
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import Launch, started
from benchmarks.load import Load, send, session, set_pace
from benchmarks.processes import ProcessTree
from benchmarks.replies import Exchange, WrongReplyError, check
from benchmarks.upstream import Pace, upstream
from tests.support.engines import MODEL
from tests.support.gateway import TOKENWAY
from tokenway.gateway.commands.batch.results import Result

CLIENT, BY_URL = "a client of `tokenway serve`", "`tokenway batch --url`"
IN_FLIGHT = 320  # the engine's 256 slots, and a queue for them
LONG_FILE = 100_000
MOST_MEGABYTES = 200


async def batch(settings: Settings) -> list[Comparison]:
    with upstream() as engine:
        return [
            await _speed(settings, engine, "an engine that takes no time", _load(settings.sized(10_000), 16, 0.0)),
            await _speed(settings, engine, "20 ms a token", _load(settings.sized(3_000), 64, 0.02)),
            *await _memory(engine, _load(settings.sized(LONG_FILE), 4, 0.0)),
        ]


def _load(lines: int, tokens: int, token_interval: float) -> Load:
    pace = Pace(token_interval, record=False)
    return Load(clients=IN_FLIGHT, requests=lines, tokens=tokens, pace=pace, stream=False)


async def _speed(settings: Settings, engine: str, name: str, load: Load) -> Comparison:
    """Each contestant's time includes the start of its gateway."""
    ways = {OURS: _in_process, CLIENT: _by_client, BY_URL: _by_url}
    rates: dict[str, list[float]] = {contestant: [] for contestant in ways}
    order = list(ways)
    for _ in range(settings.repeats):
        for contestant in order:
            exchanges = [load.exchange() for _ in range(load.requests)]
            rates[contestant].append(load.requests / await ways[contestant](engine, load, exchanges))
            for exchange in exchanges:
                check(exchange)
        order = order[1:] + order[:1]
    work = f"A batch of {load.requests:,} chats, {name}"
    return Comparison(work, "lines/s", rates, [Target(CLIENT, 1, at_least=True)])


async def _memory(engine: str, load: Load) -> list[Comparison]:
    exchanges = [load.exchange() for _ in range(load.requests)]
    await _set_pace(engine, load)
    with tempfile.TemporaryDirectory() as folder:
        files = _write_input(Path(folder), exchanges)
        _, fresh = await _run(*_model(engine), *files)
        os.truncate(files[1], files[1].stat().st_size * 99 // 100)
        _, resumed = await _run(*_model(engine), *files)
        _read_output(files[1], exchanges)
    for exchange in exchanges:
        check(exchange)
    work, targets = f"A batch of {load.requests:,} chats", [Target(None, MOST_MEGABYTES)]
    return [
        Comparison(work, "MB, peak", {OURS: [fresh]}, targets),
        Comparison(work, "MB, peak, resumed at 99%", {OURS: [resumed]}, targets),
    ]


async def _in_process(engine: str, load: Load, exchanges: list[Exchange]) -> float:
    await _set_pace(engine, load)
    return await _by_command(exchanges, *_model(engine))


async def _by_url(engine: str, load: Load, exchanges: list[Exchange]) -> float:
    async with started(_serve, engine) as (station, starting):
        await _set_pace(engine, load)
        return starting + await _by_command(exchanges, "--url", station.url, f"--concurrency={load.clients}")


async def _by_client(engine: str, load: Load, exchanges: list[Exchange]) -> float:
    """It has its bodies ready, parses nothing and saves nothing."""
    unsent = iter(exchanges)

    async def client() -> None:
        for exchange in unsent:
            await send(http, station.url, exchange)

    async with started(_serve, engine) as (station, starting), session() as http:
        await _set_pace(engine, load)
        began = time.monotonic()
        await asyncio.gather(*(client() for _ in range(load.clients)))
        return starting + time.monotonic() - began


async def _by_command(exchanges: list[Exchange], *flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        files = _write_input(Path(folder), exchanges)
        seconds, _ = await _run(*flags, *files)
        _read_output(files[1], exchanges)
    return seconds


async def _run(*args: str | Path) -> tuple[float, float]:
    """The command's seconds, and its peak of megabytes."""
    began = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([TOKENWAY, "batch", *args], stdout=log, stderr=log)
        try:
            async with ProcessTree(process.pid).memory_samples(0.1) as megabytes:
                # It is not reaped yet, so that the last sample still finds it.
                await asyncio.to_thread(os.waitid, os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                seconds = time.monotonic() - began
        finally:
            process.kill()
        if process.wait():
            log.seek(0)
            raise WrongReplyError(f"tokenway batch failed:\n{log.read().decode()[-4000:]}")
    return seconds, max(megabytes)


def _model(engine: str) -> list[str]:
    return [MODEL, "--backend", f"vllm={engine}"]


def _serve(port: int, engine: str, _: Path) -> Launch:
    return Launch([TOKENWAY, "serve", *_model(engine), "--port", str(port)])


async def _set_pace(engine: str, load: Load) -> None:
    async with session() as http:
        await set_pace(http, engine, load.pace)


def _write_input(folder: Path, exchanges: list[Exchange]) -> tuple[Path, Path]:
    """The paths of INPUT and OUTPUT."""
    lines = (
        {"custom_id": f"request-{i}", "method": "POST", "url": "/v1/chat/completions", "body": Raw(exchange.body)}
        for i, exchange in enumerate(exchanges)
    )
    (folder / "in.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))
    return folder / "in.jsonl", folder / "out.jsonl"


def _read_output(path: Path, exchanges: list[Exchange]) -> None:
    for result in msgspec.json.Decoder(Result).decode_lines(path.read_bytes()):
        if response := result.response:
            exchange = exchanges[int(result.custom_id.removeprefix("request-"))]
            exchange.status = response.status_code
            exchange.reads.append((0.0, bytes(response.body)))
