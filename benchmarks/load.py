"""Sends a bounded load through one contestant, and measures what it cost."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchmarks.processes import ProcessTree
from benchmarks.prose import prose
from benchmarks.replies import Exchange, Receipt, WrongReplyError, check
from benchmarks.upstream import Pace, Timeline
from tests.support.engines import MODEL

API_KEY = "sk-tokenway-benchmark-on-loopback-only"
DEADLINE_SECONDS = 240


class Station(Struct, frozen=True):
    """A running contestant."""

    url: str
    upstream: str
    processes: ProcessTree


class Load(Struct, frozen=True, kw_only=True):
    clients: int  # each sends a request as soon as its last one is answered
    requests: int
    tokens: int  # in each reply
    pace: Pace
    prompt_words: int = 40
    stream: bool = True
    top_logprobs: int = 0
    is_connected: bool = False  # every connection is opened before the clock starts, as on a server in steady use

    def exchange(self) -> Exchange:
        system = {"role": "system", "content": "You are a helpful assistant."}
        messages = [system, {"role": "user", "content": prose(self.prompt_words)}]
        body = {"model": MODEL, "messages": messages, "max_tokens": self.tokens, "stream": self.stream}
        if self.top_logprobs:
            body |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        return Exchange(msgspec.json.encode(body))


class Outcome(Struct, frozen=True):
    cpu_seconds: float
    peak_megabytes: float
    delays: list[float]  # seconds outside the engine: of each streamed token, or of each whole request


async def run(station: Station, load: Load) -> Outcome:
    """Raises WrongReplyError unless every reply was complete and right."""
    exchanges = [load.exchange() for _ in range(load.requests)]
    unsent = iter(exchanges)

    async def client(number: int) -> None:
        await asyncio.sleep(number * max(0.002, 0.1 / load.clients))  # real clients are not in step
        for exchange in unsent:
            await send(http, station.url, exchange)
            if exchange.status != 200:
                check(exchange)

    async with session() as http:
        await set_pace(http, station.upstream, load.pace)
        if load.is_connected:
            await _run_all(send(http, station.url, replace(load, tokens=4).exchange()) for _ in range(load.clients))
        with no_collection():
            async with station.processes.memory_samples(0.25) as megabytes:
                before = station.processes.cpu_seconds()
                await _run_all(map(client, range(load.clients)))
                cpu_seconds = station.processes.cpu_seconds() - before
        async with http.get(f"{station.upstream}/timeline") as reply:
            timeline = msgspec.json.decode(await reply.read(), type=Timeline)
    delays = [delay for exchange in exchanges for delay in _delays(check(exchange), timeline, load.stream)]
    return Outcome(cpu_seconds, max(megabytes), delays)


@asynccontextmanager
async def session() -> AsyncIterator[aiohttp.ClientSession]:
    headers = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(DEADLINE_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as http:
        yield http


async def set_pace(http: aiohttp.ClientSession, upstream: str, pace: Pace) -> None:
    async with http.post(f"{upstream}/pace", data=msgspec.json.encode(pace)) as reply:
        reply.raise_for_status()


async def send(http: aiohttp.ClientSession, url: str, exchange: Exchange) -> None:
    """Parses nothing, so that the client takes little of the machine. A broken connection leaves status 0."""
    exchange.sent = time.monotonic()
    try:
        async with http.post(f"{url}/v1/chat/completions", data=exchange.body) as reply:
            async for data in reply.content.iter_any():
                exchange.reads.append((time.monotonic(), data))
            exchange.status = reply.status
    except (aiohttp.ClientError, TimeoutError) as error:
        exchange.reads = [(time.monotonic(), repr(error).encode())]


async def _run_all(clients: Iterable[Coroutine[None, None, None]]) -> None:
    """The first failure ends them all."""
    try:
        async with asyncio.timeout(DEADLINE_SECONDS), asyncio.TaskGroup() as group:
            for client in clients:
                group.create_task(client)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    except TimeoutError:
        raise WrongReplyError(f"the load took more than {DEADLINE_SECONDS} s") from None


def _delays(receipt: Receipt, timeline: Timeline, streamed: bool) -> list[float]:
    times = timeline[receipt.checksum]
    inward = 0.0 if streamed else times[0] - receipt.sent
    return [inward + arrived - times[nth] for nth, arrived in receipt.arrivals.items()]


@contextmanager
def no_collection() -> Iterator[None]:
    """A pause of the client would count as the contestant's latency."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
