"""A server that says exactly what a test tells it to, for faults that no real engine shows on demand."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from tokenway.backends.interface import EngineSpec

HANG_UP = None


@dataclass
class Script:
    url: str = ""
    requests: list = field(default_factory=list)
    connections: int = 0


def spec_for(url, vocabulary=None, **fields):
    return EngineSpec(model="test", vocabulary=vocabulary, url=url, **fields)


def whole(body, status=200):
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def scripted(*replies, tls=None):
    """Each reply is bytes to send, HANG_UP, a function of the writer, or a list of those."""
    script, waiting, handlers = Script(), list(replies), []

    async def handle(reader, writer):
        script.connections += 1
        handlers.append(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                script.requests.append(head + await reader.readexactly(int(re.search(rb"length: (\d+)", head)[1])))
                reply = waiting.pop(0)
                for part in reply if isinstance(reply, list) else [reply]:
                    if part is HANG_UP:
                        raise ConnectionError
                    await part(writer) if callable(part) else writer.write(part)
                    await writer.drain()
        writer.close()

    server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
    script.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield script
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
