"""How many tokens a second one process relays when it is never left idle.

A stream's next token leaves the engine as soon as its last has reached the client. So no two share a read, which would
let a relay that parses nothing go at the speed of memory. The engine's replies are made before the clock starts.
"""

import asyncio
import sys
import time
from collections import deque
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.contest import Settings, in_turns
from benchmarks.figures import Comparison
from benchmarks.gateways import LITELLM, started
from benchmarks.load import API_KEY, DEADLINE_SECONDS, Load, Station, no_collection
from benchmarks.replies import Exchange, WrongReplyError, check
from benchmarks.upstream import Pace, Upstream
from tests.support.fake_model import advance, fake_model
from tests.support.fake_replies import Ask, Completion
from tests.support.fake_vllm import Connection, chunked

STREAMS, TOKENS = 256, 400
LITELLM_SHARE = 1 / 16  # of the tokens, so that its turn takes no longer than the others'


class Client(asyncio.Protocol):
    """One stream, from both its ends."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.done = exchange, asyncio.Event()
        self.engine: asyncio.Transport | None = None
        self.unsent: deque[bytes] = deque()
        self._received: list[bytes] = []

    def connection_made(self, transport: Any) -> None:
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        head += f"authorization: Bearer {API_KEY}\r\ncontent-length: {len(self.exchange.body)}\r\n\r\n"
        transport.write(head.encode() + self.exchange.body)

    def data_received(self, data: bytes) -> None:
        self._received.append(data)
        if self.engine and self.unsent:
            self.engine.write(self.unsent.popleft())
        elif data.endswith(b"0\r\n\r\n"):
            self.done.set()

    def on_body(self, body: bytes) -> None:
        self.exchange.reads.append((0.0, body))

    def check(self) -> None:
        parser = httptools.HttpResponseParser(self)
        parser.feed_data(b"".join(self._received))
        self.exchange.status = parser.get_status_code()
        check(self.exchange)


async def saturation(settings: Settings) -> list[Comparison]:
    loop, engine = asyncio.get_running_loop(), Upstream()
    async with AsyncExitStack() as stack:
        server = await loop.create_server(lambda: Connection(engine), "127.0.0.1", 0, backlog=4096)
        stack.callback(server.close)
        stack.callback(asyncio.create_task(engine.tick_forever()).cancel)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stations = {
            name: (await stack.enter_async_context(started(it, url)))[0] for name, it in settings.recipes().items()
        }
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in stations}
        for order in in_turns(list(stations), 1 + settings.repeats):  # the first round warms them up
            for name in order:
                tokens = settings.sized(round(TOKENS * (LITELLM_SHARE if name == LITELLM else 1)))
                try:
                    runs[name].append(await _run(stations[name], engine, tokens))
                except (WrongReplyError, TimeoutError) as error:
                    print(f"{name} failed a round: {error!r}", file=sys.stderr)
    rates, shares = ({name: [run[at] for run in runs[name][1:]] for name in runs} for at in (0, 1))
    work = f"{STREAMS} streams, as fast as they are relayed"
    return [Comparison(work, "tokens/s", rates), Comparison(work, "% of a core", shares)]


async def _run(station: Station, engine: Upstream, tokens: int) -> tuple[float, float]:
    load = Load(clients=STREAMS, requests=STREAMS, tokens=tokens, pace=Pace(0.0))
    exchanges = [load.exchange() for _ in range(STREAMS)]
    clients = {advance(0, msgspec.json.decode(it.body, type=Ask).prompt_ids()): Client(it) for it in exchanges}
    engine.set_pace(Pace(0.0, gather=2 * STREAMS, record=False))  # so that it makes no token of its own
    connect, port = asyncio.get_running_loop().create_connection, urlsplit(station.url).port or 0
    async with AsyncExitStack() as stack, asyncio.timeout(DEADLINE_SECONDS / 4):
        for client in clients.values():
            stack.callback((await connect(lambda client=client: client, "127.0.0.1", port))[0].close)
        while len(engine.running) < STREAMS:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.5)  # the heads have arrived
        while engine.running:
            connection, answer = engine.running.popitem()
            client = clients[answer.state]
            client.engine, client.unsent = connection.transport, _writes(answer)
        with no_collection():
            began, before = time.perf_counter(), station.processes.cpu_seconds()
            for client in clients.values():
                client.data_received(b"")
            await asyncio.gather(*(client.done.wait() for client in clients.values()))
            seconds, cpu_seconds = time.perf_counter() - began, station.processes.cpu_seconds() - before
    for client in clients.values():
        client.check()
    return STREAMS * tokens / seconds, 100 * cpu_seconds / seconds


def _writes(answer: Completion) -> deque[bytes]:
    """A token that shows no text goes with the next, since its client may get nothing for it."""
    writes, held = deque[bytes](), b""
    while not answer.finish:
        held += chunked(answer.step())
        if fake_model().text[answer.last] or answer.finish:
            writes.append(held + (b"0\r\n\r\n" if answer.finish else b""))
            held = b""
    return writes
