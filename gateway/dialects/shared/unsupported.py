"""Fields that other servers know, and that this one cannot honour.

A body's struct lists them in a class variable `REFUSED`, and has no attributes for them.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from tokenway.gateway.errors import bad_field

# By field: the one value that does nothing and so passes, as null does; and what to do instead.
Refused = Mapping[str, tuple[object, str]]
LEAVE_OUT = "leave it out"


def refused_of(body_type: type) -> Refused:
    return getattr(body_type, "REFUSED", {})


def refuse_unsupported(raw: bytes, body_type: type) -> None:
    """Raises if a body's JSON gives a refused field a value that would do something."""
    if not refused_of(body_type):
        return
    given = msgspec.to_builtins(_decoder_of_refused(body_type).decode(raw))
    for field, value in given.items():
        harmless, remedy = refused_of(body_type)[field]
        if value != harmless:
            raise bad_field(field, f"is not supported: {remedy}", code="unsupported")


@cache
def _decoder_of_refused(body_type: type) -> msgspec.json.Decoder[Any]:
    fields = [(field, Any, None) for field in refused_of(body_type)]
    return msgspec.json.Decoder(msgspec.defstruct("Refused", fields, omit_defaults=True))
