"""The time to start, and the memory of many open streams, at once and over time."""

import asyncio
import time

from benchmarks.contest import Settings, contest, samples, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import FLOOR, LITELLM, ROUTER, started
from benchmarks.load import Load, send, session, set_pace
from benchmarks.replies import check
from benchmarks.upstream import Pace, upstream

STREAMS = 2000
MOST_MEGABYTES = 300
SOAK_SECONDS = 600
FIRST_HALF = "its first half"


async def startup(settings: Settings) -> list[Comparison]:
    recipes = settings.recipes(OURS, LITELLM)
    seconds: dict[str, list[float]] = {name: [] for name in recipes}
    with upstream() as url:
        for _ in range(1 + settings.repeats):
            for name, recipe in recipes.items():
                async with started(recipe, url) as (_, taken):
                    seconds[name].append(taken)
    warm = {name: taken[1:] for name, taken in seconds.items()}  # the first start fills the caches on disk
    return [Comparison("Launch to first answer", "seconds", warm, [Target(LITELLM, 1 / 5)])]


async def memory(settings: Settings) -> list[Comparison]:
    """One run: a process keeps its peak, so a second would not be a sample of its own."""
    count = settings.sized(STREAMS)
    load = Load(clients=count, requests=count, tokens=4, pace=Pace(0.25, gather=count))
    async with stations(settings.recipes(OURS, LITELLM, FLOOR, ROUTER)) as running:
        outcomes = await contest({name: (station, load) for name, station in running.items()}, 1)
    peaks = samples(outcomes, lambda outcome: outcome.peak_megabytes)
    return [Comparison(f"{count:,} open streams", "MB, peak", peaks, [Target(None, MOST_MEGABYTES)])]


async def soak(settings: Settings) -> list[Comparison]:
    count, seconds = settings.sized(STREAMS), settings.sized(SOAK_SECONDS)
    load = Load(clients=count, requests=count, tokens=settings.sized(60), pace=Pace(0.25, record=False))

    async def client(number: int) -> None:
        await asyncio.sleep(number / count * load.tokens * load.pace.token_interval)
        while time.monotonic() < end:
            await send(http, station.url, exchange := load.exchange())
            check(exchange)

    async with stations(settings.recipes(OURS)) as running, session() as http:
        station = running[OURS]
        await set_pace(http, station.upstream, load.pace)
        end = time.monotonic() + seconds
        async with station.processes.memory_samples(1) as megabytes, asyncio.TaskGroup() as clients:
            for number in range(count):
                clients.create_task(client(number))
    peaks = {OURS: [max(megabytes)], FIRST_HALF: [max(megabytes[: len(megabytes) // 2])]}
    work = f"{count:,} open streams for {seconds / 60:.2g} minutes"
    return [Comparison(work, "MB, peak", peaks, [Target(None, MOST_MEGABYTES), Target(FIRST_HALF, 1.05)])]
