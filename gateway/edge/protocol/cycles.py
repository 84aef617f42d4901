"""Two kinds of request whose replies uvicorn would get wrong. A `cycle` is its object for a request and its reply."""

from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


def reply_as_to_http_1_0(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks and no `100 Continue`, so a stream is sent bare, and ends with its connection."""
    cycle.chunked_encoding = False
    cycle.waiting_for_100_continue = False
    cycle.send = partial(_send_without_length, cycle)  # type: ignore[method-assign]


def close_unless_continued(cycle: RequestResponseCycle) -> None:
    """A client that is refused in place of `100 Continue` may or may not send its body, so no request can follow."""
    cycle.send = partial(_send_and_close_unless_continued, cycle)  # type: ignore[method-assign]


async def _send_without_length(cycle: RequestResponseCycle, message: Any) -> None:
    # Without chunks uvicorn checks the body against a length, so it is told that of each part.
    cycle.expected_content_length = len(message.get("body", b""))
    await RequestResponseCycle.send(cycle, message)


async def _send_and_close_unless_continued(cycle: RequestResponseCycle, message: Any) -> None:
    if cycle.waiting_for_100_continue and cycle.more_body:
        cycle.keep_alive = False
    await RequestResponseCycle.send(cycle, message)
