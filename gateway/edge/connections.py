"""uvicorn's HTTP connection, with limits on what it may cost before anyone has shown a key."""

import asyncio
import resource
from collections.abc import Callable
from http import HTTPStatus
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.line import Line

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_PIPELINED = 16
MAX_CONNECTIONS = 16_384  # beyond this, or three quarters of the descriptors, each new one closes an idle one
HEAD_SECONDS = 10.0
_LINGER_SECONDS = 2.0  # closing on unread bytes resets the connection, and the client would never see the refusal
_PIECE_BYTES = 16 * 1024  # parsed between two looks at the limits


class Connection(HttpToolsProtocol):
    _idle: ClassVar[dict["Connection", None]] = {}  # those that are serving no request, the longest idle first

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0  # since the last piece of a body, so trailers count too
        self._ahead: list[RequestResponseCycle] = []  # requests that `cycle` is pipelined behind
        self._refused = False
        self._timer: asyncio.TimerHandle | None = None
        if self._idle and len(self.connections) > _most_connections():
            next(iter(self._idle))._make_room()
        self._wait(HEAD_SECONDS, self._time_out)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()
        for cycle in self._ahead:  # uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        if (serving := self._ahead[0] if self._ahead else self.cycle) and (tell := _line_of(serving).on_loss):
            tell()

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            if self._refused or self.transport.is_closing():
                return
            piece = data[start : start + _PIECE_BYTES]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse(_head_too_large())
        if self._timer is None and self in self._idle:  # half of a head, or the body of a request that was refused
            self._wait(HEAD_SECONDS, self._time_out)

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse(_head_too_large())
        if self._is_serving:
            self._ahead.append(self.cycle)
        if len(self._ahead) > MAX_PIPELINED:
            self.transport.abort()
        if self._refused or self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        self._head_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()
        holds_head = self.scope["method"] == "POST" and not self.expect_100_continue
        line = self.scope["state"]["line"] = Line(self.transport, self.flow, holds_head=holds_head)
        self.cycle.transport = cast(asyncio.Transport, line)
        if self._ahead:
            self.flow.resume_reading()  # or nobody would see the client leave

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        _line_of(self.cycle).has_body = True
        if self.cycle.response_complete:  # the rest of a refused request has come
            self._wait(self.timeout_keep_alive, self.transport.close)

    def on_response_complete(self) -> None:
        if self._ahead:
            del self._ahead[0]
        elif not self.transport.is_closing():
            self._idle[self] = None
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(HttpError("the request is not valid HTTP/1.1", 400))

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _wait(self, seconds: float, then: Callable[[], None]) -> None:
        self._stop_waiting()
        self._idle[self], self._timer = None, self.loop.call_later(seconds, then)

    def _stop_waiting(self) -> None:
        self._idle.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self._head_bytes:
            self._refuse(HttpError(f"the request's head took more than {HEAD_SECONDS:g} s to arrive", 408))
        self.transport.close()

    def _make_room(self) -> None:
        if self.cycle is None:  # its request may be on the way
            self._refuse(HttpError("the server has too many connections", 503, code="overloaded", retry_after=1))
        self._stop_waiting()
        self.transport.abort()

    def _refuse(self, error: HttpError) -> None:
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        if self._is_serving:  # a reply now would be taken for that of an earlier request
            self.transport.abort()
            return
        self.transport.write(_last_reply(error))
        self.transport.write_eof()
        self._wait(_LINGER_SECONDS, self.transport.abort)


def _line_of(cycle: RequestResponseCycle) -> Line:
    return cast(Line, cycle.transport)


def _most_connections() -> int:
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)


def _head_too_large() -> HttpError:
    message = f"the request's head has more than {MAX_HEAD_BYTES} bytes, or more than {MAX_HEADERS} headers"
    return HttpError(message, 431, code="head_too_large")


def _last_reply(error: HttpError) -> bytes:
    body = encode(openai_error(error))
    headers = {"content-type": "application/json", "content-length": len(body), "connection": "close", **error.headers}
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body
