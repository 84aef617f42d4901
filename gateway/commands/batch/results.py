"""A line of the output: OpenAI's, with a stamp that ties it to its request.

This is a stored format. Every later release must resume from it, so a change of meaning takes a new VERSION.
"""

import secrets

from msgspec import Raw, Struct

from tokenway.gateway.commands.batch.lines import BadLine, Line
from tokenway.gateway.commands.batch.replies import Reply

VERSION = 1
OPENING = b'{"id":"batch_req_'  # of every line


class Stamp(Struct, frozen=True, omit_defaults=True):
    version: int
    line: int
    model: str | None = None
    digest: str | None = None
    order: str | None = None
    fingerprint: str | None = None
    adjusted: tuple[str, ...] = ()


class Response(Struct, frozen=True):
    status_code: int
    request_id: str
    body: Raw


class Failure(Struct, frozen=True):
    """Of a line that has no HTTP reply."""

    code: str
    message: str


class Result(Struct, frozen=True):
    id: str
    custom_id: str
    response: Response | None
    error: Failure | None
    tokenway: Stamp

    @property
    def succeeded(self) -> bool:
        return self.response is not None and self.response.status_code == 200


def replied(line: Line, reply: Reply, fingerprint: str | None) -> Result:
    by_gateway = filter(None, reply.headers.get("x-tokenway-adjusted", "").split(", "))
    adjusted = (*line.adjusted, *by_gateway)
    stamp = Stamp(VERSION, line.number, line.model, line.digest, line.order, fingerprint, adjusted)
    if reply.body is None:
        return Result(_new_id(), line.custom_id, None, Failure("no_reply", reply.cause), stamp)
    response = Response(reply.status, reply.headers.get("x-request-id", ""), reply.body)
    return Result(_new_id(), line.custom_id, response, None, stamp)


def rejected(line: BadLine) -> Result:
    failure = Failure(line.code, f"line {line.number}: {line.cause}")
    return Result(_new_id(), line.custom_id, None, failure, Stamp(VERSION, line.number))


def _new_id() -> str:
    return f"batch_req_{secrets.token_hex(12)}"
