"""What it costs to read an engine's streams with tokenway's own HTTP client, and with the usual libraries."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import msgspec

from benchmarks.contest import Settings, in_turns
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.load import Load, no_collection, session, set_pace
from benchmarks.relaying import streams
from benchmarks.replies import Exchange, check
from benchmarks.upstream import upstream
from tests.backends.reference import tokenizer
from tests.support.engines import MODEL
from tokenway.backends import EngineSpec
from tokenway.backends.remote.client import Client

PATH = "/v1/chat/completions"

Post = Callable[[bytes], AsyncIterator[bytes]]  # from a request's body to each read of its reply


async def http_clients(settings: Settings) -> list[Comparison]:
    load = streams(settings)
    async with AsyncExitStack() as stack:
        url = stack.enter_context(upstream())
        async with session() as http:
            await set_pace(http, url, load.pace)
        clients = {OURS: _ours(url), "aiohttp": _aiohttp(url), "httpx": _httpx(url)}
        posts = {name: await stack.enter_async_context(client) for name, client in clients.items()}
        costs: dict[str, list[float]] = {name: [] for name in posts}
        for order in in_turns(list(posts), 1 + 2 * settings.repeats):  # the first round warms them up
            for name in order:
                costs[name].append(await _microseconds_per_token(posts[name], load))
    samples = {name: values[1:] for name, values in costs.items()}
    targets = [Target(name, 1) for name in samples if name != OURS]
    return [Comparison("The HTTP client alone, on 64 streams", "µs of CPU per token", samples, targets, paired=True)]


async def _microseconds_per_token(post: Post, load: Load) -> float:
    async def read(exchange: Exchange) -> None:
        exchange.reads = [(0.0, data) async for data in post(exchange.body)]
        exchange.status = 200  # any other reply fails the check by its body

    exchanges = [load.exchange() for _ in range(load.requests)]
    with no_collection():
        before = time.process_time()
        await asyncio.gather(*map(read, exchanges))
        seconds = time.process_time() - before
    for exchange in exchanges:
        check(exchange)
    return seconds / (load.requests * load.tokens) * 1e6


@asynccontextmanager
async def _ours(url: str) -> AsyncIterator[Post]:
    async def post(body: bytes) -> AsyncIterator[bytes]:
        reply = await client.send(PATH, msgspec.Raw(body))
        while data := await reply.read():
            yield data
        reply.release()

    client = Client(EngineSpec(model=MODEL, vocabulary=tokenizer(), url=url))
    yield post
    client.close()


@asynccontextmanager
async def _aiohttp(url: str) -> AsyncIterator[Post]:
    async def post(body: bytes) -> AsyncIterator[bytes]:
        async with client.post(url + PATH, data=body) as reply:
            while data := await reply.content.readany():
                yield data

    async with session() as client:
        yield post


@asynccontextmanager
async def _httpx(url: str) -> AsyncIterator[Post]:
    async def post(body: bytes) -> AsyncIterator[bytes]:
        async with client.stream("POST", url + PATH, content=body) as reply:
            async for data in reply.aiter_raw():
                yield data

    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=None), trust_env=False) as client:
        yield post
