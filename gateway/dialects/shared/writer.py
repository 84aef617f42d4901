"""What every dialect of generation provides, and the pieces of wire format that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import msgspec

from tokenway.gateway.dialects.shared.errors import openai_error
from tokenway.gateway.errors import ApiError
from tokenway.gateway.schema import Context, Delta, Request, Usage

encode = msgspec.json.Encoder().encode
DONE = b"data: [DONE]\n\n"


def event(data: object, name: str | None = None) -> bytes:
    """One server-sent event."""
    if name is None:
        return b"data: %b\n\n" % encode(data)
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(data))


class Writer(ABC):
    """Encodes one reply: either `whole`, or `chunk` for each delta and then `closing`."""

    @abstractmethod
    def whole(self, choices: Sequence[Delta], usage: Usage) -> object:
        """`choices` holds each choice's deltas folded into one, in order."""

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes:
        """Any number of events, or none."""

    @abstractmethod
    def closing(self, usage: Usage) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """What ends a stream in place of `closing`."""
        return event(openai_error(error))


class GenerationBody(Protocol):
    def request(self) -> Request: ...

    def writer(self, context: Context) -> Writer: ...
