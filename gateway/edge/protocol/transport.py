"""The socket, as one request's reply sees it."""

import asyncio
import fcntl
import sys
import termios
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Scope

_STATUS_LINE_START = b"HTTP/1.1 "


class ReplyTransport(asyncio.WriteTransport):
    """Stands between uvicorn and the connection's real transport, for one reply.

    It counts what is written, so that it can tell a slow reader from one that has stopped. And it leaves closing to
    the connection, which may first have to let the client finish sending.
    """

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport = transport
        self._close = close
        self._sent_ahead = 0  # bytes of the status line that have gone before uvicorn wrote it
        self._written = 0  # bytes
        self._delivered = 0  # bytes, when it was last asked

    @staticmethod
    def of(scope: Scope) -> "ReplyTransport":
        transport: ReplyTransport = scope["state"]["reply_transport"]
        return transport

    def attach_to(self, scope: Scope) -> None:
        scope["state"]["reply_transport"] = self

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
        if self._sent_ahead:
            data = data[self._sent_ahead :]
            self._sent_ahead = 0
        if not self._transport.is_closing():
            self._written += len(data)
            self._transport.write(data)

    def close(self) -> None:
        self._close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()


def _unacknowledged_bytes(transport: asyncio.Transport) -> int:
    """What the kernel has taken and the peer has not. It is 0 where the kernel does not say, as on macOS."""
    with suppress(OSError, ValueError):
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)
    return 0
