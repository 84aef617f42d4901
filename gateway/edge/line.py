"""A request's own line to its socket, for what ASGI does at the price of a task, a timer or a packet."""

import asyncio
from collections.abc import Callable
from typing import ClassVar

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl

from tokenway.gateway.edge.sockets import unacknowledged_bytes

_STATUS_LINE_START = b"HTTP/1.1 "
_MOST_HELD_BYTES = 16 * 1024  # the transport cannot push back on what it has not been given


class Line(asyncio.WriteTransport):
    """Stands in for the reply's transport, so that what uvicorn writes stays in order with what is held here."""

    _holding: ClassVar[list["Line"]] = []  # those that have chunks for the next flush

    def __init__(
        self,
        transport: asyncio.Transport,
        flow: FlowControl,
        close: Callable[[], None],
        *,
        holds_head: bool,
        is_chunked: bool = True,
    ) -> None:
        self.has_body = False  # all of the request has come
        self.on_loss: Callable[[], None] | None = None
        self._transport, self._flow, self._close = transport, flow, close
        self._is_chunked = is_chunked
        self._holds_head = holds_head  # until the body begins, so that the head costs no packet of its own
        self._held = b""
        self._sent_ahead = 0  # bytes of the status line
        self._written = self._delivered = 0  # bytes

    @staticmethod
    def of(scope: Scope) -> "Line | None":
        """None for a request that came through no socket."""
        line: Line | None = scope.get("state", {}).get("line")
        return line

    def watch(self, on_loss: Callable[[], None]) -> None:
        """Calls `on_loss` when the client leaves. For after the body has been taken."""
        self.on_loss = on_loss
        self._flow.resume_reading()  # uvicorn pauses on a large body, and a socket that is not read shows no close

    def write_chunk(self, data: bytes) -> bool:
        """For the middle of a stream. False if the chunk has to wait for the client, and so go through `send`.

        It leaves with those of the other streams, on the loop's next turn. A system call between one stream's token
        and the next would push the gateway out of the CPU's caches, at a tenth more for each token.
        """
        if self._flow.write_paused or len(self._held) > _MOST_HELD_BYTES or not self._is_chunked:
            return False
        if not self._holding:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._holding.append(self)
        self._held += b"%x\r\n%b\r\n" % (len(data), data)
        return True

    def send_ahead(self) -> None:
        """Before the reply begins: sends the next of the bytes that every reply begins with, while there are any."""
        if byte := _STATUS_LINE_START[self._sent_ahead : self._sent_ahead + 1]:
            self._sent_ahead += 1
            self._transport.write(byte)

    def has_delivered_more(self) -> bool:
        """Whether the client has taken anything since this was last asked.

        The kernel holds megabytes, and has room for more only once a third of them have gone. So it is asked too.
        """
        waiting = self._transport.get_write_buffer_size() + unacknowledged_bytes(self._transport)
        before, self._delivered = self._delivered, self._written - waiting
        return self._delivered > before

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._held += data[self._sent_ahead :]
        self._sent_ahead = 0
        if self._holds_head:
            self._holds_head = False
        else:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    @classmethod
    def _flush_all(cls) -> None:
        lines = cls._holding[:]
        cls._holding.clear()
        for line in lines:
            line._flush()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._written += len(held)
            self._transport.write(held)
