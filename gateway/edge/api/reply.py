"""The outgoing half of an HTTP exchange: a whole reply or a stream, and a client that leaves or stops reading."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from time import monotonic

from starlette.types import Send

from tokenway.gateway.config.settings import ClientSettings
from tokenway.gateway.edge.api.request import HttpRequest
from tokenway.gateway.edge.protocol.transport import ReplyTransport

_EVENT_STREAM = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class State(Enum):
    UNSENT = auto()  # nothing has gone out, so an error can still have its own status
    STREAMING = auto()  # the head of a stream has gone out, so an error has to be an event
    ANSWERED = auto()  # that of a whole reply has, so no error can follow
    ABANDONED = auto()  # the client has left, or has stopped reading


class Reply:
    """The reply to one request. When it becomes ABANDONED, it calls `on_abandoned`. It must be closed."""

    def __init__(
        self, request: HttpRequest, send: Send, settings: ClientSettings, on_abandoned: Callable[[], object]
    ) -> None:
        self.state = State.UNSENT
        self.headers: dict[str, str] = {}
        self._request = request
        self._send = send
        self._settings = settings
        self._on_abandoned = on_abandoned
        self._watching: asyncio.Task[None] | None = None

        # For a stream.
        self._last_headers: Callable[[], Mapping[str, str]] = dict
        self._is_writing = False
        self._last_activity = 0.0  # when a write last began, or the client was last seen to read
        self._timer: asyncio.TimerHandle | None = None
        self._commenting: asyncio.Task[None] | None = None

    def watch_client(self) -> None:
        """From now on, notices if the client leaves. For after the request's body has been read."""
        self._watching = asyncio.create_task(self._abandon_on_departure())

    async def send_whole(self, pieces: Sequence[bytes], status: int = 200) -> None:
        """Sends JSON. Returns once the client has read all but the last piece."""
        self.close()
        length = sum(map(len, pieces))
        await self._send_head(status, {"content-type": "application/json", "content-length": str(length)})
        self.state = State.ANSWERED
        for number, piece in enumerate(pieces, 1):
            await self._send({"type": "http.response.body", "body": piece, "more_body": number < len(pieces)})

    def expect_stream(self, last_headers: Callable[[], Mapping[str, str]]) -> None:
        """From now on, a quiet stream gets comments, and one that is not read is abandoned.

        Nothing is sent yet. `last_headers` is asked at the moment that the head goes out.
        """
        self._last_headers = last_headers
        self._last_activity = monotonic()
        self._look_again_in(min(self._settings.keep_alive_interval, self._settings.stall_timeout))

    async def send_events(self, events: bytes, *, last: bool = False) -> None:
        """Sends part of a stream, and before the first part its head. It waits while the client is behind."""
        self._is_writing = True
        self._last_activity = monotonic()
        if self.state is State.UNSENT:
            self.state = State.STREAMING
            await self._send_head(200, {**_EVENT_STREAM, **self._last_headers()})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})
        self._is_writing = False
        if last:
            self.close()

    def close(self) -> None:
        """Stops all that it does in the background."""
        for chore in (self._timer, self._commenting, self._watching):
            if chore:
                chore.cancel()
        # These refer back to it, and a cycle would keep the request in memory until the next collection.
        self._commenting = self._watching = None
        self._last_headers = dict

    async def _send_head(self, status: int, more_headers: Mapping[str, str]) -> None:
        headers = [(name.encode(), value.encode()) for name, value in {**more_headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _look_again_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look_at_stream)

    def _look_at_stream(self) -> None:
        """Abandons a stream whose write has waited too long, and sends a comment on one that has had none."""
        interval = self._settings.keep_alive_interval
        patience = self._settings.stall_timeout
        # A write can wait for minutes on a client that reads slowly and steadily.
        if self._is_writing and ReplyTransport.of(self._request.scope).has_delivered_more():
            self._last_activity = monotonic()
        quiet = monotonic() - self._last_activity
        if self._is_writing and quiet >= patience:
            self._abandon()
            return
        if not self._is_writing and quiet >= interval:
            self._commenting = asyncio.create_task(self.send_events(b": keep-alive\n\n"))
            quiet = 0
        waits = [limit - quiet for limit in (interval, patience) if limit > quiet]
        self._look_again_in(min(waits, default=interval))

    async def _abandon_on_departure(self) -> None:
        await self._request.departure()
        self._watching = None  # so that it does not cancel itself
        self._abandon()

    def _abandon(self) -> None:
        self.close()
        self.state = State.ABANDONED
        self._on_abandoned()
