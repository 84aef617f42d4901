"""One HTTP/1.1 connection. Every streamed token passes through here, so a read costs one future and no more."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

import httptools

from tokenway.backends.causes import Cause
from tokenway.backends.interface import EngineError

MAX_HEAD_BYTES = 64 << 10
PAUSE_AT_BYTES = 64 << 10  # unread body; beyond it the engine is left to wait on TCP


class Connection(asyncio.Protocol):
    """Sends a request and is then its response: `status`, `read` until it gives nothing, and `release`."""

    _transport: asyncio.Transport

    def __init__(self, keep: Callable[["Connection"], None]) -> None:
        self._keep = keep
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self.on_body = self._unread.append
        self._parser = httptools.HttpResponseParser(self)
        self._reader: asyncio.Future[bytes] | None = None
        self._head_bytes = self._waiting_bytes = 0
        self._failure: str | None = None
        self._cause: Cause | None = None  # of the failure
        self._complete = True
        self._has_length = self._reusable = False
        self.status = 0

    @property
    def is_open(self) -> bool:
        return self._failure is None

    @property
    def has_answered(self) -> bool:
        return self._head_bytes > 0

    async def send(self, request: bytes) -> Self:
        """Returns once the response's body has begun. A failure or a cancellation closes the connection."""
        self.status = self._head_bytes = 0
        self._complete = self._has_length = self._reusable = False
        try:
            if self.is_open:
                self._transport.write(request)
            if first := await self.read():
                self._unread.insert(0, first)
        except BaseException:
            self.close()
            raise
        return self

    def read(self) -> asyncio.Future[bytes]:
        """All of the body that has come since the last read. Empty at its end."""
        reader = self._reader = self._loop.create_future()
        if self._unread or self._complete or self._failure:
            self._deliver()
        return reader

    def take(self) -> bytes:
        """As `read`, without waiting."""
        data = b"".join(self._unread)
        self._unread.clear()
        if self._waiting_bytes > PAUSE_AT_BYTES and self.is_open:
            self._transport.resume_reading()
        self._waiting_bytes = 0
        return data

    def release(self) -> None:
        """Keep the connection if its response has ended. If not, closing it is what makes the engine stop."""
        if self._reusable and self.is_open:
            self.take()
            self._keep(self)
        else:
            self.close()

    def close(self) -> None:
        self._fail("the connection was closed")
        self._unread.clear()  # the parser refers back to this, so only a collection would free it

    def _deliver(self) -> None:
        reader, self._reader = self._reader, None
        if reader is None or reader.cancelled():
            return
        if self._unread or self._complete:
            reader.set_result(self.take())
        else:
            reader.set_exception(EngineError(self._failure, cause=self._cause))

    def _fail(self, reason: str, cause: Cause | None = None) -> None:
        if self.is_open:
            self._failure = reason
            self._cause = cause
            self._transport.abort()
            self._deliver()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self.status:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the reply is not HTTP/1.1", Cause.WRONG_ENGINE)
        if not self.status and self._head_bytes > MAX_HEAD_BYTES:
            self._fail("the reply's headers are too long", Cause.WRONG_ENGINE)
        if self._unread or self._complete:  # a head alone is nothing to act on
            self._deliver()
        if self._unread and self.is_open:
            self._waiting_bytes += len(data)
            if self._waiting_bytes > PAUSE_AT_BYTES:
                self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open and self.status and not self._has_length and exc is None:
            self._complete = True
        detail = f": {exc}" if exc else ""
        self._fail(f"the engine closed the connection{detail}", Cause.BROKE_OFF)

    def on_message_begin(self) -> None:
        if self._complete:
            raise EngineError("a reply to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._has_length = True

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            self._reusable = self._parser.should_keep_alive()
