"""The outgoing half of an HTTP exchange: a whole reply or a stream, and a client that leaves or stops reading."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from time import monotonic

from starlette.types import Send

from tokenway.gateway.config.settings import ClientSettings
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
        self, send: Send, transport: ReplyTransport, settings: ClientSettings, on_abandoned: Callable[[], object]
    ) -> None:
        self.state = State.UNSENT
        self.headers: dict[str, str] = {}
        self._send = send
        self._transport = transport
        self._settings = settings
        self._on_abandoned = on_abandoned

        # For a stream.
        self._last_headers: Callable[[], Mapping[str, str]] = dict
        self._waits_for_client = False
        self._last_activity = 0.0  # when it last wrote or began to wait, or the client was last seen to read
        self._timer: asyncio.TimerHandle | None = None
        self._commenting: asyncio.Task[None] | None = None

    def watch_client(self) -> None:
        """From now on, notices if the client leaves. For after the request's body has been read."""
        self._transport.watch(self._abandon)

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

    @property
    def takes_events(self) -> bool:
        """Whether `write_events` may be called now. If not, await `make_room` first."""
        return self.state is State.STREAMING and not self._transport.is_full

    async def make_room(self) -> None:
        """Waits while the client is behind, and sends the stream's head if that has not gone."""
        self._waits_for_client = True
        self._last_activity = monotonic()
        try:
            await self._transport.drain()
        finally:
            self._waits_for_client = False
        if self.state is State.UNSENT:
            self.state = State.STREAMING
            await self._send_head(200, {**_EVENT_STREAM, **self._last_headers()})

    def write_events(self, events: bytes) -> None:
        self._transport.write_chunk(events)
        self._last_activity = monotonic()

    async def end_stream(self, events: bytes) -> None:
        """Sends the last events."""
        await self.make_room()
        self.close()
        await self._send({"type": "http.response.body", "body": events})

    def close(self) -> None:
        """Stops all that it does in the background."""
        if self._timer:
            self._timer.cancel()
        if self._commenting:
            self._commenting.cancel()
        # These refer back to it, and a cycle would keep the request in memory until the next collection.
        self._commenting = None
        self._last_headers = dict
        self._transport.on_departure = None

    async def _send_head(self, status: int, more_headers: Mapping[str, str]) -> None:
        headers = [(name.encode(), value.encode()) for name, value in {**more_headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _look_again_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look_at_stream)

    def _look_at_stream(self) -> None:
        """Abandons a stream that has waited too long for its client, and sends a comment on one that is quiet."""
        interval = self._settings.keep_alive_interval
        patience = self._settings.stall_timeout
        # A client that reads slowly and steadily can take minutes to catch up.
        if self._waits_for_client and self._transport.has_delivered_more():
            self._last_activity = monotonic()
        quiet = monotonic() - self._last_activity
        if self._waits_for_client and quiet >= patience:
            self._abandon()
            return
        if not self._waits_for_client and quiet >= interval:
            self._commenting = asyncio.create_task(self._comment())
            quiet = 0
        waits = [limit - quiet for limit in (interval, patience) if limit > quiet]
        self._look_again_in(min(waits, default=interval))

    async def _comment(self) -> None:
        await self.make_room()
        self.write_events(b": keep-alive\n\n")

    def _abandon(self) -> None:
        self.close()
        self.state = State.ABANDONED
        self._on_abandoned()
