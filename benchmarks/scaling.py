"""How tokenway's cost grows with each thing that can grow, and what a huge prompt does to other streams."""

import asyncio
from functools import partial

from msgspec.structs import replace

from benchmarks.contest import Settings, contest, samples, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import tokenway
from benchmarks.load import Load, Station, run, send, session
from benchmarks.relaying import streams
from benchmarks.replies import check
from benchmarks.upstream import Pace

TENTH, UNDISTURBED = "at a tenth", "without it"
MEGABYTE_OF_WORDS = 180_000
STALL_MILLISECONDS = 50


async def scaling(settings: Settings) -> list[Comparison]:
    chats = Load(clients=8, requests=settings.sized(64), tokens=4, pace=Pace(0.005), stream=False)
    flows = Load(clients=16, requests=16, tokens=settings.sized(40), pace=Pace(0.005))
    crowd = replace(flows, pace=Pace(0.02))
    words, tokens = settings.sized(1000), flows.tokens * 10
    recipes = {f"{count}": partial(tokenway, replicas=count) for count in (1, 10, 100)}
    async with stations(recipes) as running:
        one, ten, hundred = running.values()
        await contest({name: (station, chats) for name, station in running.items()}, 1)
        pairs = {
            f"prompt ({words * 10:,} words)": [(one, replace(chats, prompt_words=n * words)) for n in (1, 10)],
            f"reply ({tokens:,} tokens)": [(one, flows), (one, replace(flows, tokens=tokens))],
            "streams (160)": [(one, crowd), (one, replace(crowd, clients=160, requests=160))],
            "replicas (100)": [(ten, chats), (hundred, chats)],
        }
        comparisons = []
        for what, (small, large) in pairs.items():
            outcomes = await contest({OURS: large, TENTH: small}, settings.repeats)
            cpu = samples(outcomes, lambda outcome: outcome.cpu_seconds * 1000)
            comparisons.append(Comparison(f"Ten times the {what}", "ms of CPU in all", cpu, [Target(TENTH, 10)]))
    return comparisons


async def stall(settings: Settings) -> list[Comparison]:
    load = streams(settings)
    worst: dict[str, list[float]] = {OURS: [], UNDISTURBED: []}
    async with stations({OURS: tokenway}) as running:
        for _ in range(settings.repeats):
            worst[UNDISTURBED].append(max((await run(running[OURS], load)).delays) * 1000)
            worst[OURS].append(await _worst_delay_beside_a_megabyte(running[OURS], load) * 1000)
    work = "64 streams while a 1 MB prompt arrives"
    return [Comparison(work, "ms, longest delay of any token", worst, [Target(None, STALL_MILLISECONDS)])]


async def _worst_delay_beside_a_megabyte(station: Station, load: Load) -> float:
    huge = replace(load, prompt_words=MEGABYTE_OF_WORDS, tokens=4).exchange()
    async with session() as http:
        others = asyncio.create_task(run(station, load))
        await asyncio.sleep(load.tokens * load.pace.token_interval / 8)
        await send(http, station.url, huge)
        outcome = await others
    check(huge)
    return max(outcome.delays)
