"""Reads the events of one of llama-server's streams."""

from tokenway.backends.causes import Cause
from tokenway.backends.interface import EngineError
from tokenway.backends.remote.client import EventSplitter
from tokenway.backends.remote.connection import Connection
from tokenway.backends.remote.errors import malformed_event
from tokenway.backends.remote.llama_server.wire import ERRORS, Event, decode_event


class EventStream:
    """A response, and the events that have come on it and are not yet read."""

    def __init__(self, response: Connection) -> None:
        self._response = response
        self._splitter = EventSplitter()
        self._unread: list[bytes] = []
        self._is_closed = False

    async def read(self) -> list[Event]:
        """The events that have come. It waits until there is one."""
        await self._wait()
        lines = self._unread
        self._unread = []
        return _decoded(lines)

    async def peek(self) -> Event:
        """The next event, which `read` will give too."""
        await self._wait()
        return _decoded(self._unread[:1])[0]

    def has_advanced(self) -> bool:
        """Whether more events have come since the last look. It does not wait, and `read` will give them."""
        if self._is_closed:
            return False
        lines = self._splitter.feed(self._response.take())
        self._unread += lines
        return bool(lines)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._response.release()

    async def _wait(self) -> None:
        while not self._unread:
            data = await self._response.read()
            if not data:
                raise EngineError("the stream ended with no finish", cause=Cause.BROKE_OFF)
            self._unread += self._splitter.feed(data)


def _decoded(lines: list[bytes]) -> list[Event]:
    try:
        events = list(map(decode_event, lines))
    except ValueError as error:
        raise malformed_event(error) from None
    for event in events:
        if event.error:
            raise ERRORS.classify(event.error.code, event.error.message, {})
    return events
