"""Shorter ways from a reply to its socket than uvicorn's own."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class HeadHolder(asyncio.WriteTransport):
    """Stands in for a reply's transport until its body begins, so that the head costs no packet of its own."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)
        else:
            self._head = bytes(data)

    def close(self) -> None:
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()


def chunk_writer(send: Send) -> Callable[[bytes], bool]:
    """For the middle of a stream. It gives False for a chunk that has to wait, or go through `send` for any cause."""
    cycle = getattr(send, "__self__", None)
    return partial(_write_chunk, cycle) if isinstance(cycle, RequestResponseCycle) else lambda _: False


def _write_chunk(cycle: RequestResponseCycle, data: bytes) -> bool:
    if cycle.flow.write_paused or cycle.disconnected or not cycle.chunked_encoding:
        return False
    cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True
