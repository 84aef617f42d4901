"""uvicorn's HTTP connection, with limits on what it may cost before anyone has shown a key.

It also does what RFC 9112 asks and uvicorn leaves out: it declines upgrades, streams to HTTP/1.0, answers a client
that has closed its own side, and lets a client finish an upload that has been refused.
"""

import asyncio
import resource
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, ClassVar, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.half_close import close_if_gone
from tokenway.gateway.edge.line import Line

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_PIPELINED = 16
MAX_PIPELINED_BYTES = 2**20  # of the bodies that wait behind a request
MAX_CONNECTIONS = 16_384  # beyond this, or three quarters of the descriptors, each new one closes an idle one
HEAD_SECONDS = 10.0
# Closing on unread bytes resets the connection, and the client would never see its refusal.
_LINGER_SECONDS = 2.0  # after a head that is refused
_UPLOAD_SECONDS = 60.0  # for a body that is refused, while it keeps arriving
_PIECE_BYTES = 16 * 1024  # parsed between two looks at the limits


class Connection(HttpToolsProtocol):
    _idle: ClassVar[dict["Connection", None]] = {}  # those that are serving no request, the longest idle first

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0  # since the last piece of a body, so trailers count too
        self._ahead: list[RequestResponseCycle] = []  # requests that `cycle` is pipelined behind
        self._is_deaf = False  # whatever still arrives is thrown away
        self._declines_upgrade = False  # the head that is being parsed offers one
        self._upload_deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._half_closed: asyncio.Task[None] | None = None
        if self._idle and len(self.connections) > _most_connections():
            next(iter(self._idle))._make_room()
        self._wait(HEAD_SECONDS, self._time_out)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()
        if self._half_closed:
            self._half_closed.cancel()
        for cycle in self._ahead:  # uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        if self.cycle and (tell := _line_of(self._first_cycle).on_loss):
            tell()

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open, for the replies to the requests that have come whole."""
        if self._ahead and not _line_of(self.cycle).has_body:
            self._drop_last_request()
        if not (self._is_serving and _line_of(self.cycle).has_body):
            return False
        self.cycle.keep_alive = False
        self._half_closed = self._half_closed or self.loop.create_task(close_if_gone(self.transport, self._send_ahead))
        return True

    def data_received(self, data: bytes) -> None:
        if self._is_deaf and self._upload_deadline:
            self._wait_for_rest_of_upload()
        for start in range(0, len(data), _PIECE_BYTES):
            if self._is_deaf or self.transport.is_closing():
                return
            piece = data[start : start + _PIECE_BYTES]
            self._head_bytes += len(piece)
            self._parse(piece)
            if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse(_head_too_large())
        if self._timer is None and self in self._idle:  # half of a head
            self._wait(HEAD_SECONDS, self._time_out)

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse(_head_too_large())
        elif self.parser.get_method() == b"CONNECT":
            self._refuse(HttpError("this server is no proxy", 400))
        elif self.parser.should_upgrade():
            self._declines_upgrade = True
            return
        if self._is_serving:
            self._ahead.append(self.cycle)
        if len(self._ahead) > MAX_PIPELINED:
            self.transport.abort()
        if self._is_deaf or self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        self._head_bytes, self._upload_deadline = 0, None
        self._stop_waiting()
        super().on_headers_complete()
        self._fit_out(self.cycle)
        if self._ahead:
            self.flow.resume_reading()  # or nobody would see the client leave

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
        if self.cycle.response_complete:
            self._wait_for_rest_of_upload()
        elif self._ahead:
            self.flow.resume_reading()
            if sum(len(cycle.body) for cycle in (*self._ahead[1:], self.cycle)) > MAX_PIPELINED_BYTES:
                self._drop_last_request()
                raise ConnectionAbortedError

    def on_message_complete(self) -> None:
        if self._declines_upgrade:
            return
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

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _first_cycle(self) -> RequestResponseCycle:
        """The request whose reply comes next."""
        return self._ahead[0] if self._ahead else self.cycle

    def _parse(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                data = self._begin_again_without_upgrade() + data[offer.args[0] :]
                continue
            except httptools.HttpParserError:
                self._refuse(HttpError("the request is not valid HTTP/1.1", 400))
            return

    def _begin_again_without_upgrade(self) -> bytes:
        """The parser skips the body of a request that offers an upgrade. Gives the head for a new one to read."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self._declines_upgrade = False
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        return b"\r\n".join([*lines, b"", b""])

    def _fit_out(self, cycle: RequestResponseCycle) -> None:
        """Gives a new request its line, and what its version of HTTP and its `Expect` call for."""
        is_chunked = self.scope["http_version"] != "1.0"
        holds_head = self.scope["method"] == "POST" and not self.expect_100_continue
        line = Line(self.transport, self.flow, self._close_after_reply, holds_head=holds_head, is_chunked=is_chunked)
        self.scope["state"]["line"] = line
        cycle.transport = cast(asyncio.Transport, line)
        if not is_chunked:
            cycle.chunked_encoding = cycle.waiting_for_100_continue = False
            cycle.send = partial(_send_until_close, cycle)  # type: ignore[method-assign]
        elif self.expect_100_continue:
            cycle.send = partial(_send_and_close_unless_continued, cycle)  # type: ignore[method-assign]

    def _send_ahead(self) -> None:
        if not self._first_cycle.response_started:
            _line_of(self._first_cycle).send_ahead()

    def _drop_last_request(self) -> None:
        """The reply before it closes the connection, which tells the client to send the rest again."""
        self.pipeline.popleft()
        self.cycle = self._ahead.pop()
        self.cycle.keep_alive = False
        self._is_deaf = True

    def _close_after_reply(self) -> None:
        """A reply has ended that closes the connection. A client that is still sending may finish first."""
        is_sending = not self._ahead and (self._is_deaf or not _line_of(self.cycle).has_body)
        if not is_sending or self._half_closed or self.transport.is_closing():
            self.transport.close()
            return
        self._is_deaf = True
        self.transport.write_eof()
        self.flow.resume_reading()
        self._wait_for_rest_of_upload()

    def _wait_for_rest_of_upload(self) -> None:
        now = self.loop.time()
        self._upload_deadline = self._upload_deadline or now + _UPLOAD_SECONDS
        if now < self._upload_deadline:
            self._wait(HEAD_SECONDS, self.transport.close)
        else:
            self.transport.close()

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
        if self._is_deaf or self.transport.is_closing():
            return
        self._is_deaf, self._upload_deadline = True, None
        if self._is_serving:  # a reply now would be taken for that of an earlier request
            self.transport.abort()
            return
        self.transport.write(_last_reply(error))
        self.transport.write_eof()
        self._wait(_LINGER_SECONDS, self.transport.abort)


async def _send_until_close(cycle: RequestResponseCycle, message: Any) -> None:
    """HTTP/1.0 has no chunks, so a stream ends with its connection. uvicorn wants a length, and gets each part's."""
    cycle.expected_content_length = len(message.get("body", b""))
    await RequestResponseCycle.send(cycle, message)


async def _send_and_close_unless_continued(cycle: RequestResponseCycle, message: Any) -> None:
    """A client that is refused in place of `100 Continue` may or may not send its body, so nothing can follow it."""
    if cycle.waiting_for_100_continue and cycle.more_body:
        cycle.keep_alive = False
    await RequestResponseCycle.send(cycle, message)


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
