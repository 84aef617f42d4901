"""An overflow in the form from which every release of Codex knows to compact."""

import secrets
import time

from tokenway.gateway.dialects.responses.body import ResponsesBody
from tokenway.gateway.dialects.responses.writer import ResponseWriter
from tokenway.gateway.dialects.shared.errors import HttpError


def overflow_stream(body: ResponsesBody, model: str, error: HttpError) -> bytes:
    """A whole stream that only fails. Older releases read the code in `response.failed`, and not that of a 400."""
    reply = body.blank_reply(f"resp_{secrets.token_hex(12)}", model, int(time.time()))
    return ResponseWriter(reply, spellings={}).failure(error)
