"""From a request for a GGUF that is not loaded to its first token, beside llama-server's router mode."""

import asyncio
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.contest import Settings, in_turns
from benchmarks.engine_load import essays, send_burst
from benchmarks.engine_servers import LARGER_MODEL, Contestant, like_llama_server, running
from benchmarks.figures import OURS, Comparison, Target
from tests.support.engines import CONTEXT_LENGTH, gguf_file
from tests.support.gateway import TOKENWAY
from tokenway.backends.machine import default_threads

ROUTER_MODE = "llama-server's router mode"
NAME = "cold"
QUIET_SECONDS = 1.0  # for the last engine's process to end


async def cold_start(settings: Settings) -> list[Comparison]:
    files = {"135M Q8_0": gguf_file("q8_0"), "1.7B Q4_0": gguf_file("q4_0", LARGER_MODEL)}
    return [await _compare(label, file, settings.rounds) for label, file in files.items()]


async def _compare(label: str, gguf: Path, rounds: int) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{NAME}.gguf").symlink_to(gguf)
        ours = Contestant(OURS, NAME, (TOKENWAY, "serve", folder, "--unload-after=0"))
        flags = ("--models-dir", folder, "--threads", str(default_threads()), "--ctx-size", str(CONTEXT_LENGTH))
        theirs = Contestant(ROUTER_MODE, NAME, (like_llama_server(), *flags))
        with running(ours) as our_url, running(theirs) as their_url:
            urls = {OURS: our_url, ROUTER_MODE: their_url}
            seconds: dict[str, list[float]] = {name: [] for name in urls}
            for order in in_turns(list(urls), 1 + rounds):
                for name in order:
                    seconds[name].append(await _first_token(urls[name]))
                    if name == ROUTER_MODE:
                        await _unload(urls[name])
                    await asyncio.sleep(QUIET_SECONDS)
    warm = {name: taken[1:] for name, taken in seconds.items()}  # the first load fills the kernel's cache of the file
    return Comparison(f"A cold GGUF, {label}", "seconds to the first token", warm, [Target(ROUTER_MODE, 1.2)], True)


async def _first_token(url: str) -> float:
    began = time.perf_counter()
    await send_burst(url, NAME, essays(1, 1))
    return time.perf_counter() - began


async def _unload(url: str) -> None:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await session.post("/models/unload", json={"model": NAME})
