"""The socket, as one request's reply sees it."""

import asyncio
import fcntl
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl

_STATUS_LINE_START = b"HTTP/1.1 "
_MOST_BUFFERED_BYTES = 16 * 1024  # the real transport cannot push back on what it has not been given


class ReplyTransport(asyncio.WriteTransport):
    """Stands between uvicorn and the connection's real transport, for one request.

    uvicorn writes a reply's head, a whole body, and a stream's end. The chunks of a stream come by `write_chunk`. It
    also tells the API what ASGI would tell only at the price of a task and a timer: `has_body` and `on_departure`.
    """

    _awaiting_flush: ClassVar[list["ReplyTransport"]] = []  # all that have chunks for the loop's next turn

    def __init__(
        self,
        transport: asyncio.Transport,
        flow: FlowControl,
        close: Callable[[], None],
        *,
        joins_head_to_body: bool,  # the first write waits for the second, so that the head costs no packet of its own
        is_chunked: bool = True,
    ) -> None:
        """`close` closes the connection, which may first have to let the client finish sending."""
        self.flow = flow  # it has `write_paused` while the client is behind, and `drain` to wait that out
        self.has_body = False  # all of the request has come
        self.on_departure: Callable[[], None] | None = None  # the connection calls it when the client has left
        self._transport = transport
        self._close = close
        self._buffers_next_write = joins_head_to_body
        self._is_chunked = is_chunked
        self._buffer = b""
        self._sent_ahead = 0  # bytes of the status line that have gone before uvicorn wrote it
        self._written = 0  # bytes
        self._delivered = 0  # bytes, when it was last asked

    @staticmethod
    def of(scope: Scope) -> "ReplyTransport":
        transport: ReplyTransport = scope["state"]["reply_transport"]
        return transport

    def attach_to(self, scope: Scope) -> None:
        scope["state"]["reply_transport"] = self

    def watch(self, on_departure: Callable[[], None]) -> None:
        """Has `on_departure` called when the client leaves. For after the body has been read."""
        self.on_departure = on_departure
        self.flow.resume_reading()  # uvicorn pauses on a large body, and a socket that is not read shows no close

    def unwatch(self) -> None:
        self.on_departure = None

    def write_chunk(self, data: bytes) -> None:
        """Adds to a stream whose head has been written. `data` must not be empty, which would end it.

        It leaves with the chunks of the other streams, on the loop's next turn. A system call between one stream's
        token and the next one's would push the gateway out of the CPU's caches.
        """
        self._buffer += b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
        self._buffers_next_write = False
        if len(self._buffer) > _MOST_BUFFERED_BYTES:
            self._flush()
            return
        if not self._awaiting_flush:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._awaiting_flush.append(self)

    def send_ahead(self) -> None:
        """Before the reply begins, sends the next of the few bytes that every reply begins with, while any is left."""
        if byte := _STATUS_LINE_START[self._sent_ahead : self._sent_ahead + 1]:
            self._sent_ahead += 1
            self._transport.write(byte)

    def has_delivered_more(self) -> bool:
        """Whether the client has taken anything since this was last asked.

        The kernel buffers megabytes, and takes more only once a third of them have gone. So it is asked too.
        """
        waiting = self._transport.get_write_buffer_size() + _unacknowledged_bytes(self._transport)
        delivered_before = self._delivered
        self._delivered = self._written - waiting
        return self._delivered > delivered_before

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._buffer += data[self._sent_ahead :]
        self._sent_ahead = 0
        if self._buffers_next_write:
            self._buffers_next_write = False
        else:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    @classmethod
    def _flush_all(cls) -> None:
        transports = cls._awaiting_flush.copy()
        cls._awaiting_flush.clear()
        for transport in transports:
            transport._flush()

    def _flush(self) -> None:
        data = self._buffer
        self._buffer = b""
        if data and not self._transport.is_closing():
            self._written += len(data)
            self._transport.write(data)


def _unacknowledged_bytes(transport: asyncio.Transport) -> int:
    """What the kernel has taken and the peer has not. It is 0 where the kernel does not say, as on macOS."""
    with suppress(OSError, ValueError):
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)
    return 0
