"""What the hostile clients of one key, and callers with none, cost the honest streams of another."""

import asyncio
import json
import os
import re
import resource
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from benchmarks import hostile_clients
from benchmarks.contest import Settings, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import Launch, configured
from benchmarks.hostile_clients import HOSTILE_KEY, SCORER
from benchmarks.load import Load, Station, run, session
from benchmarks.relaying import streams
from benchmarks.replies import WrongReplyError
from tests.support.engines import MODEL
from tests.support.fake_vllm import fake_vllm_process

MEMORY_CAP = 2 * 10**9
SECONDS = 60
SETTLING_SECONDS = 10


class Harm(Struct, frozen=True):
    longest_delay: float  # seconds
    faults: float
    megabytes: list[float]  # from before the attack until it has settled


async def hostile(settings: Settings) -> list[Comparison]:
    runs = [await _harm_done(settings) for _ in range(settings.repeats)]
    figures = {
        "ms, longest delay of any token": ([harm.longest_delay * 1000 for harm in runs], 250),
        "failed rounds of streams, ejections and 500s, in all": ([sum(harm.faults for harm in runs)], 0),
        "MB, peak": ([max(harm.megabytes) for harm in runs], MEMORY_CAP / 1e6),
        "MB more than before, at the end": ([harm.megabytes[-1] - harm.megabytes[0] for harm in runs], 50),
    }
    work = "64 streams beside hostile clients"
    return [Comparison(work, unit, {OURS: values}, [Target(None, most)]) for unit, (values, most) in figures.items()]


async def _harm_done(settings: Settings) -> Harm:
    """To a fresh process, from which memory is measured."""
    load = streams(settings)
    async with _capped_gateway() as station:
        await run(station, load)
        async with station.processes.memory_samples(0.1) as megabytes:
            attack = asyncio.create_task(_attack(station, settings.sized(SECONDS)))
            delays, failures = await _stream_until(attack, station, load)
            await asyncio.sleep(SETTLING_SECONDS)
        async with session() as http, http.get(f"{station.url}/metrics") as reply:
            ejections = sum(map(float, re.findall(r"^tokenway_ejections_total\S* (.*)", await reply.text(), re.M)))
    print(*(f"{name}: {counts}" for name, counts in attack.result().items()), sep="\n", file=sys.stderr)
    bugs = sum(counts.get("500", 0) for counts in attack.result().values())
    return Harm(max(delays), failures + ejections + bugs, megabytes)


@asynccontextmanager
async def _capped_gateway() -> AsyncIterator[Station]:
    """Prompts are scored on a second fake engine, since that holds up the other streams of a fake."""

    def recipe(port: int, engine_url: str, folder: Path) -> Launch:
        urls = {MODEL: engine_url, SCORER: scorer.url}
        models = [
            {"name": name, "source": MODEL, "replicas": [{"backend": "vllm", "url": urls[name]}]} for name in urls
        ]
        return configured(port, folder, models, HOSTILE_KEY)

    with fake_vllm_process() as scorer:
        os.setpriority(os.PRIO_PROCESS, scorer.process.pid, os.nice(0) + 10)  # a real one has a machine of its own
        async with stations({OURS: recipe}) as running:
            resource.prlimit(running[OURS].processes.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            yield running[OURS]


async def _attack(station: Station, seconds: int) -> dict[str, dict[str, int]]:
    command = [sys.executable, "-m", hostile_clients.__name__, str(urlsplit(station.url).port), str(seconds)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    statuses: dict[str, dict[str, int]] = json.loads((await process.communicate())[0])
    return statuses


async def _stream_until(attack: asyncio.Task[object], station: Station, load: Load) -> tuple[list[float], int]:
    delays, failures = [], 0
    while not attack.done():
        try:
            delays.append(max((await run(station, load)).delays))
        except WrongReplyError as error:
            print(f"an honest stream failed: {error}", file=sys.stderr)
            failures += 1
    return delays, failures
