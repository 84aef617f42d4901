"""One HTTP exchange on plain ASGI: the body in, a reply or a stream out, and a client that leaves or stalls."""

import asyncio
from collections.abc import Callable, Mapping

from starlette.types import Receive, Scope, Send

from tokenway.gateway.config.settings import ClientSettings
from tokenway.gateway.errors import ApiError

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
        self.gone = False
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._receive, self._send, self._settings = receive, send, settings
        self._helpers: list[asyncio.Task[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._error_event: Callable[[ApiError], bytes] | None = None
        self._streaming = False  # the headers of a stream have gone out
        self._sending = False
        self._sent = 0  # writes since the last tick
        self._stalled_seconds = 0.0

    def header(self, name: bytes) -> str:
        return self.request_headers.get(name, b"").decode("latin-1")

    async def body(self) -> bytes:
        """Also starts to watch for the client's leaving."""
        limit = self._settings.max_body_bytes
        size, parts, more = 0, [], True
        declared = int(self.request_headers.get(b"content-length", 0))
        while more and max(size, declared) <= limit:
            try:
                async with asyncio.timeout(self._settings.stall_timeout):
                    message = await self._receive()
            except TimeoutError:
                raise ApiError("the body stopped arriving", status=408, headers={"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientGoneError
            parts.append(message["body"])
            size += len(message["body"])
            more = message.get("more_body", False)
        if max(size, declared) > limit:
            raise ApiError(f"the body is larger than the limit of {limit} bytes", status=413, code="body_too_large")
        self._helpers.append(asyncio.create_task(self._watch()))
        return b"".join(parts)

    async def reply(self, body: bytes, status: int = 200) -> None:
        self.close()
        headers = [*_JSON, (b"content-length", b"%d" % len(body)), *_raw(self.headers)]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: ApiError, body: bytes) -> None:
        if self._streaming and self._error_event:
            await self.write(self._error_event(error), last=True)
        else:
            self.headers |= error.headers
            await self.reply(body, error.status)

    def expect_stream(self, error_event: Callable[[ApiError], bytes]) -> None:
        """From now on, a stream that is quiet for an interval gets a comment, and a stalled one is cut off."""
        self._error_event = error_event
        self._set_timer()

    async def write(self, events: bytes, *, last: bool = False) -> None:
        """The first write sends the headers: until then, an error can still be an HTTP error."""
        self._sending = True
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS + _raw(self.headers)})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})
        self._sending = False
        self._sent += 1
        if last:
            self.close()

    def close(self) -> None:
        for helper in self._helpers:
            helper.cancel()
        if self._timer:
            self._timer.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._abandon()

    def _set_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._settings.keep_alive_interval, self._tick)

    def _tick(self) -> None:
        stalled = self._sending and not self._sent
        self._stalled_seconds = self._stalled_seconds + self._settings.keep_alive_interval if stalled else 0.0
        if self._stalled_seconds >= self._settings.stall_timeout:
            self._abandon()
            return
        if not (self._sent or self._sending):
            self._helpers[1:] = [asyncio.create_task(self._comment())]
        self._sent = 0
        self._set_timer()

    async def _comment(self) -> None:
        await self.write(b": keep-alive\n\n")
        self._sent = 0

    def _abandon(self) -> None:
        self.close()
        self.gone = True
        self.task.cancel()


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
