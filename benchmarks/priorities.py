"""What low work costs a normal chat, and what making way costs the engine."""

import asyncio
import time
from pathlib import Path
from statistics import fmean

import aiohttp
import msgspec
from msgspec.structs import replace

from benchmarks.contest import Settings, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import Launch, configured
from benchmarks.load import Load, Station, send, session, set_pace
from benchmarks.replies import check
from benchmarks.upstream import Pace
from tests.support.engines import MODEL
from tests.support.fake_vllm import Stats

SLOTS, LOW_KEYS, STREAMS_EACH = 16, ("low-1", "low-2", "low-3"), 10
CHAT = Load(clients=1, requests=1, tokens=8, pace=Pace(0.02, record=False))
ALONE = "alone"


def _recipe(port: int, upstream: str, folder: Path) -> Launch:
    model = {"name": MODEL, "replicas": [{"backend": "vllm", "url": upstream, "max_concurrency": SLOTS}]}
    return configured(port, folder, [model], *LOW_KEYS, others={"priority": "low"})


async def priorities(settings: Settings) -> list[Comparison]:
    count = settings.sized(40)
    async with stations({OURS: _recipe}) as running, session() as http:
        station = running[OURS]
        await set_pace(http, station.upstream, CHAT.pace)
        alone = await _first_tokens(http, station, count)
        is_over = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for key in LOW_KEYS * STREAMS_EACH:
                tasks.create_task(_keep_busy(station, key, is_over))
            await asyncio.sleep(1)
            made_before, began = await _tokens_made(http, station), time.monotonic()
            crowded = await _first_tokens(http, station, count)
            made = await _tokens_made(http, station) - made_before
            steps = (time.monotonic() - began) / CHAT.pace.token_interval
            is_over.set()
    work = "A normal chat while low keys fill every slot"
    limit = round(1.5 * fmean(alone) + 50)
    return [
        Comparison(work, "ms to the first token", {OURS: crowded, ALONE: alone}, [Target(None, limit)]),
        Comparison(work, "% of slots making tokens", {OURS: [100 * made / steps / SLOTS]}, [Target(None, 95, True)]),
    ]


async def _first_tokens(http: aiohttp.ClientSession, station: Station, count: int) -> list[float]:
    milliseconds = []
    for _ in range(count):
        await send(http, station.url, exchange := CHAT.exchange())
        receipt = check(exchange)
        milliseconds.append(1000 * (min(receipt.arrivals.values()) - receipt.sent))
    return milliseconds


async def _keep_busy(station: Station, key: str, is_over: asyncio.Event) -> None:
    async with session() as http:
        http.headers["authorization"] = f"Bearer {key}"
        while not is_over.is_set():
            await send(http, station.url, exchange := replace(CHAT, tokens=200).exchange())
            check(exchange)


async def _tokens_made(http: aiohttp.ClientSession, station: Station) -> int:
    async with http.get(f"{station.upstream}/stats") as reply:
        return msgspec.json.decode(await reply.read(), type=Stats).completion_tokens
