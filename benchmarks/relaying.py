"""What a request, and a streamed token, costs each contestant."""

import os
from statistics import median, quantiles

from msgspec.structs import replace

from benchmarks.contest import Outcomes, Settings, contest, samples, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import LITELLM
from benchmarks.load import Load, Outcome, Station
from benchmarks.processes import ProcessTree
from benchmarks.upstream import Pace

DIRECT = "no gateway"


async def chat(settings: Settings) -> list[Comparison]:
    load = Load(clients=8, requests=settings.sized(48), tokens=16, pace=Pace(0.005), stream=False)
    return await _compare("Short chat, whole reply", load, settings, Target(LITELLM, 1 / 20))


async def stream(settings: Settings) -> list[Comparison]:
    return await _compare("64 streams", streams(settings), settings, Target(LITELLM, 1 / 12))


async def logprobs(settings: Settings) -> list[Comparison]:
    load = replace(streams(settings), top_logprobs=5)
    return await _compare("64 streams with `top_logprobs: 5`", load, settings, Target(LITELLM, 1 / 10))


def streams(settings: Settings) -> Load:
    return Load(clients=64, requests=64, tokens=settings.sized(128), pace=Pace(0.02))


async def _compare(work: str, load: Load, settings: Settings, *targets: Target) -> list[Comparison]:
    load, rounds = replace(load, is_connected=True), settings.rounds * (2 if load.stream else 5)
    async with stations(settings.recipes()) as running:
        url = running[OURS].upstream
        running[DIRECT] = Station(url, url, ProcessTree(os.getpid()))
        for warm_up in _warm_ups(load, settings):
            await contest({name: (station, warm_up) for name, station in running.items()}, 1)
        # LiteLLM's turns are long, and it is far enough from the others to need fewer.
        entries = {name: (station, load) for name, station in running.items()}
        seldom = {name: entries.pop(name) for name in (LITELLM, DIRECT) if name in entries}
        outcomes = await contest(entries, rounds) | await contest(seldom, settings.repeats)
    direct = outcomes.pop(DIRECT)
    unit, count = ("token", load.requests * load.tokens) if load.stream else ("request", load.requests)
    cpu = samples(outcomes, lambda outcome: outcome.cpu_seconds / count * 1e6)
    return [
        Comparison(work, f"µs of CPU per {unit}", cpu, list(targets), paired=True),
        Comparison(work, "ms added, median", _added(outcomes, direct, 50)),
        Comparison(work, "ms added, 99th percentile", _added(outcomes, direct, 99)),
        Comparison(work, "MB, peak", samples(outcomes, lambda outcome: outcome.peak_megabytes)),
    ]


def _warm_ups(load: Load, settings: Settings) -> tuple[Load, Load]:
    """A server that has been up for an hour has met most words, and has its connections open."""
    many = settings.sized(3000)
    vocabulary = replace(load, clients=4, requests=4, tokens=many, prompt_words=many, pace=Pace(0.0))
    return vocabulary, replace(load, requests=settings.sized(64), tokens=8)


def _added(outcomes: Outcomes, direct: list[Outcome], percentile: int) -> dict[str, list[float]]:
    def delay(outcome: Outcome) -> float:
        return quantiles(outcome.delays, n=100, method="inclusive")[percentile - 1] * 1000

    baseline = median(map(delay, direct))
    return samples(outcomes, lambda outcome: delay(outcome) - baseline)
