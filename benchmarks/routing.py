"""What a router's choices cost: the time to the first token on eight engines, and the CPU time of choosing."""

import asyncio
import random
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import aiohttp
from msgspec import Struct

from benchmarks.contest import Settings, contest, samples, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import REQUIREMENTS, ROUTER, SMG, Launch, Recipe, configured, serving, tokenway
from benchmarks.load import Load, session
from benchmarks.prose import prose
from benchmarks.timed_engines import timed_engines
from benchmarks.upstream import Pace
from tests.support.engines import MODEL, free_port
from tests.support.tools import python_env

CHATS_A_SECOND = 1.2  # at a speed of 1
SECONDS_BETWEEN_TURNS = 10
WARM_UP = 0.2  # the share of the requests that is not counted
SETTLING_SECONDS = 12  # for the others to start, and for each router to find all its engines
FEW = "8 replicas"
# For each row: the engines' speed, the gateways, and the requests.
ROWS = {
    "engines a tenth as fast": (0.1, 1, 200),
    "one gateway": (1, 1, 480),
    "engines ten times as fast": (10, 1, 1200),
    "three gateways, no Valkey": (1, 3, 480),
}


class Turn(Struct, frozen=True):
    due: float  # seconds, at a speed of 1
    messages: list[dict[str, str]]
    tokens: int


async def routing(settings: Settings) -> list[Comparison]:
    names = [OURS, ROUTER, SMG] if ROUTER in settings.contestants else [OURS]
    comparisons = []
    for row, (speed, gateways, requests) in ROWS.items():
        turns = _turns(settings.sized(requests))
        runs = [_mean_wait(name, turns, speed, gateways) for name in names]
        # Each has its own engines. Only on fast ones would they compete for the cores.
        waits = [await run for run in runs] if speed > 1 else await asyncio.gather(*runs)
        figures = {name: [1000 * wait] for name, wait in zip(names, waits, strict=True)}
        targets = [Target(peer, 1) for peer in names[1:]]
        comparisons.append(Comparison(f"Routing chats: {row}", "ms to the first token, mean", figures, targets))
    return [*comparisons, await _cost_of_choosing(settings)]


def _turns(count: int) -> list[Turn]:
    """Chats of 1 to 7 turns on three system prompts. Most messages are short, and a few are very long."""
    dice = random.Random(0)
    system_prompts = [prose(400) for _ in range(3)]
    turns = []
    began = 0.0
    for _ in range(count):
        began += dice.expovariate(CHATS_A_SECOND)
        due, messages = began, [{"role": "system", "content": dice.choice(system_prompts)}]
        for _ in range(dice.randint(1, 7)):
            words = min(2000, round(dice.lognormvariate(5.2, 1.1)))
            messages = [*messages, {"role": "user", "content": prose(1 + words)}]
            turns.append(Turn(due, messages, dice.randint(4, 24)))
            messages = [*messages, {"role": "assistant", "content": prose(15)}]
            due += SECONDS_BETWEEN_TURNS * dice.uniform(0.5, 1.5)
    return sorted(turns, key=lambda turn: turn.due)[:count]


async def _mean_wait(name: str, turns: list[Turn], speed: float, gateways: int) -> float:
    async with AsyncExitStack() as stack:
        engines = stack.enter_context(timed_engines(speed))
        urls = [(await stack.enter_async_context(serving(_recipe(name, engines), "")))[0] for _ in range(gateways)]
        http = await stack.enter_async_context(session())
        await asyncio.sleep(SETTLING_SECONDS)
        dice = random.Random(0)
        waits = await asyncio.gather(*(_wait_of(turn, speed, http, dice.choice(urls)) for turn in turns))
    return fmean(waits[round(WARM_UP * len(waits)) :])


async def _wait_of(turn: Turn, speed: float, http: aiohttp.ClientSession, url: str) -> float:
    """The seconds to its first token. Raises unless its answer is whole."""
    await asyncio.sleep(turn.due / speed)
    body = {"model": MODEL, "messages": turn.messages, "max_tokens": turn.tokens, "stream": True, "logprobs": True}
    sent, first, last = time.monotonic(), None, b""
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if b'"logprob"' in line:  # a token that ends inside a character has no text
                first = first or time.monotonic()
            last = line if b'"length"' in line else last
    if not (first and last):
        raise RuntimeError(f"{url} did not finish an answer")
    return first - sent


def _recipe(name: str, engines: list[str]) -> Recipe:
    def ours(port: int, _: str, folder: Path) -> Launch:
        replicas = [{"backend": "vllm", "url": url} for url in engines]
        return configured(port, folder, [{"name": MODEL, "replicas": replicas}])

    def peer(port: int, _: str, __: Path) -> Launch:
        program = python_env(name.lower(), REQUIREMENTS[name]).with_name(name.lower())
        flags = ["--host=127.0.0.1", f"--port={port}"]
        flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command = [program, "launch"] if name == SMG else [program]
        return Launch([*command, *flags, "--policy=cache_aware", "--worker-urls", *engines])

    return ours if name == OURS else peer


async def _cost_of_choosing(settings: Settings) -> Comparison:
    """All the replicas are one engine, so each seems to have other clients, and is asked for its load."""
    chats = Load(clients=8, requests=settings.sized(200), tokens=16, pace=Pace(0.005), stream=False, prompt_words=400)
    async with stations({OURS: partial(tokenway, replicas=100), FEW: partial(tokenway, replicas=8)}) as running:
        entries = {name: (station, chats) for name, station in running.items()}
        await contest(entries, 1)
        outcomes = await contest(entries, settings.rounds)
    cpu = samples(outcomes, lambda outcome: 1e6 * outcome.cpu_seconds / chats.requests)
    return Comparison("Routing among 100 replicas", "µs of CPU per request", cpu, [Target(FEW, 2)], paired=True)
