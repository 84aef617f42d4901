"""Fields that other servers know, and that this one cannot honour.

A body's struct has no attributes for them. It lists them in the class variables `REFUSED` and `ADJUSTED`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from tokenway.gateway.adjustments import Adjustments, Kind
from tokenway.gateway.errors import bad_field

# By field: the value that does nothing and so passes, as null does, or a tuple of several; and what to do instead.
Refused = Mapping[str, tuple[object, str]]
# For wishes, without which the answer is still the one that the client is after. By field: that value, and the kind.
Adjusted = Mapping[str, tuple[object, Kind]]
LEAVE_OUT = "leave it out"


def refused_of(body_type: type) -> Refused:
    return getattr(body_type, "REFUSED", {})


def adjusted_of(body_type: type) -> Adjusted:
    return getattr(body_type, "ADJUSTED", {})


def harmless_values(harmless: object) -> tuple[object, ...]:
    return harmless if isinstance(harmless, tuple) else (harmless,)


def check_unsupported(raw: bytes, body_type: type, adjustments: Adjustments) -> None:
    """Refuses or adjusts each such field to which a body's JSON gives a value that would do something."""
    decoder = _decoder_of_unsupported(body_type)
    given = msgspec.to_builtins(decoder.decode(raw)) if decoder else {}
    for field, value in given.items():
        if field in refused_of(body_type):
            harmless, remedy = refused_of(body_type)[field]
            if value not in harmless_values(harmless):
                raise bad_field(field, f"is not supported: {remedy}", code="unsupported")
        else:
            harmless, kind = adjusted_of(body_type)[field]
            if value != harmless:
                adjustments.add(field, kind, "has no effect on this server")


@cache
def _decoder_of_unsupported(body_type: type) -> msgspec.json.Decoder[Any] | None:
    fields = [(field, Any, None) for field in (*refused_of(body_type), *adjusted_of(body_type))]
    return msgspec.json.Decoder(msgspec.defstruct("Unsupported", fields, omit_defaults=True)) if fields else None
