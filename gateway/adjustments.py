"""Where a request cannot be honoured exactly, and its client still gets the answer that it is after."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from msgspec import Struct

from tokenway.gateway.errors import bad_field

Kind = Literal["effort", "max_tokens", "schema", "turns"]  # a metric's label


class Adjustment(Struct, frozen=True):
    field: str
    kind: Kind
    cause: str


class _Recorder(Struct, frozen=True):
    strict: bool
    adjustments: list[Adjustment] = []


# A request's tasks and worker threads all inherit it, so the code that adjusts needs no argument for it.
_RECORDER: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(*, strict: bool) -> Iterator[list[Adjustment]]:
    """Gives the list that the adjustments of this block are added to. If `strict`, each is a refusal instead."""
    recorder = _Recorder(strict)
    token = _RECORDER.set(recorder)
    try:
        yield recorder.adjustments
    finally:
        _RECORDER.reset(token)


def adjust(field: str, kind: Kind, cause: str) -> None:
    """`cause` says why the field cannot be honoured as it is, in words that also fit a refusal."""
    if recorder := _RECORDER.get():
        if recorder.strict:
            raise bad_field(field, cause, code="unsupported")
        recorder.adjustments.append(Adjustment(field, kind, cause))
