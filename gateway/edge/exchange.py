"""One HTTP exchange on plain ASGI: the body in, a reply or a stream out, and a client that leaves or stalls."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic

from starlette.types import Message, Receive, Scope, Send

from tokenway.gateway.config.settings import ClientSettings
from tokenway.gateway.core.threads import on_thread
from tokenway.gateway.dialects.shared.errors import HttpError
from tokenway.gateway.edge.access.memory import BYTES_PER_BODY_BYTE, Holding
from tokenway.gateway.edge.compression import decompress
from tokenway.gateway.edge.line import Line

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class ClientGoneError(Exception):
    pass


class Exchange:
    """When the client leaves or stalls, `gone` is set and the task that made the exchange is cancelled."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: ClientSettings) -> None:
        self.request_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.headers: dict[str, str] = {}  # of the reply
        self.late_headers: Callable[[], Mapping[str, str]] = dict  # asked for at the moment that a success begins
        self.streams = False
        self.started = False  # the headers of a stream have gone out
        self.replied = False  # those of a whole reply have, and no error can follow
        self.gone = False
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop = task, task.get_loop()
        self._receive, self._send, self._settings = receive, send, settings
        self._line = Line.of(scope)
        self._comment: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._sending = False
        self._last_write = 0.0  # when it began

    def header(self, name: bytes) -> str:
        return self.request_headers.get(name, b"").decode("latin-1")

    async def body(self, key: str, holding: Holding) -> bytes:
        """Unpacked. Also starts to watch for the client's leaving."""
        limit, line = self._settings.max_body_bytes, self._line
        size, parts, more = 0, [], True
        declared = int(self.request_headers.get(b"content-length", 0))
        while more and max(size, declared) <= limit:
            message = await (self._receive_in_time() if line and not line.has_body else self._receive())
            if message["type"] == "http.disconnect":
                self.gone = True
                raise ClientGoneError
            parts.append(message["body"])
            size += len(message["body"])
            holding.add(len(message["body"]) * BYTES_PER_BODY_BYTE)
            more = message.get("more_body", False)
        if max(size, declared) > limit:
            raise _too_large("the body", limit)
        if line:
            line.watch(self._abandon)
        body = b"".join(parts)
        if (encoding := self.header(b"content-encoding").strip().lower()) not in ("", "identity"):
            body = await on_thread(key, partial(decompress, body, encoding, limit + 1))
            if len(body) > limit:
                raise _too_large("the unpacked body", limit)
            holding.add(len(body) * BYTES_PER_BODY_BYTE)
        return body

    async def reply(self, pieces: Sequence[bytes], status: int = 200) -> None:
        """Returns once the client has read all but the last piece."""
        self.close()
        if status == 200:
            self.headers |= self.late_headers()
        headers = [*_JSON, (b"content-length", b"%d" % sum(map(len, pieces))), *_raw(self.headers)]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self.replied = True
        for number, piece in enumerate(pieces, 1):
            await self._send({"type": "http.response.body", "body": piece, "more_body": number < len(pieces)})

    def keep_alive(self) -> None:
        """The reply is a stream. From now on a quiet one gets comments, and one that is not read is cut off."""
        self.streams, self._last_write = True, monotonic()
        self._look_in(min(self._settings.keep_alive_interval, self._settings.stall_timeout))

    def write_at_once(self, events: bytes) -> bool:
        """Most tokens go this way. If it gives False, they have yet to be written."""
        if written := self.started and self._line is not None and self._line.write_chunk(events):
            self._last_write = monotonic()
        return written

    async def write(self, events: bytes, *, last: bool = False) -> None:
        """The first write sends the headers: until then, an error can still be an HTTP error."""
        self._sending, self._last_write = True, monotonic()
        if not self.started:
            self.started = True
            self.headers |= self.late_headers()
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS + _raw(self.headers)})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})
        self._sending = False
        if last:
            self.close()

    def interrupt(self) -> None:
        """Cancels the task that made the exchange. The client can still be sent an error."""
        self._task.cancel()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._comment:
            self._comment.cancel()
            self._comment = None  # it refers to this, so keeping it would make a cycle
        if self._line:
            self._line.on_loss = None

    async def _receive_in_time(self) -> Message:
        try:
            async with asyncio.timeout(self._settings.stall_timeout):
                return await self._receive()
        except TimeoutError:
            raise HttpError("the body stopped arriving", 408, headers={"connection": "close"}) from None

    def _look_in(self, seconds: float) -> None:
        self._timer = self._loop.call_later(seconds, self._look_at_stream)

    def _look_at_stream(self) -> None:
        if self._sending and self._line and self._line.has_delivered_more():
            self._last_write = monotonic()  # a write can wait for minutes on a client that reads slowly and steadily
        quiet = monotonic() - self._last_write
        interval, patience = self._settings.keep_alive_interval, self._settings.stall_timeout
        if self._sending and quiet >= patience:
            self._abandon()
            return
        if not self._sending and quiet >= interval:
            self._comment = asyncio.create_task(self.write(b": keep-alive\n\n"))
            quiet = 0
        self._look_in(min((due - quiet for due in (interval, patience) if due > quiet), default=interval))

    def _abandon(self) -> None:
        self.close()
        self.gone = True
        self._task.cancel()


def _too_large(what: str, limit: int) -> HttpError:
    return HttpError(f"{what} is larger than the limit of {limit} bytes", 413, code="body_too_large")


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
