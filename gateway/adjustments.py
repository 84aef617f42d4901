"""Where a request cannot be honoured exactly, and its client still gets the answer that it is after."""

import re
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Literal

from msgspec import Struct

from tokenway.gateway.errors import bad_field

# A metric's label. docs/api.md says what each stands for.
Kind = Literal[
    "arguments",
    "context",
    "effort",
    "grammar",
    "history",
    "hosted_tool",
    "max_tokens",
    "media",
    "sampling",
    "schema",
    "store",
    "turns",
    "unicode",
    "verbosity",
]
MAX_REPORTED = 16
_INDEX = re.compile(r"\[\d+]")
_PATH = re.compile(r"[\w.\[\]]{1,80}", re.ASCII)


class Adjustment(Struct, frozen=True):
    field: str
    kind: Kind
    cause: str


class recording:
    """Gives the list that the adjustments of its block are added to. If `strict`, each is a refusal instead."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self.adjustments: list[Adjustment] = []

    def __enter__(self) -> list[Adjustment]:
        self._token = _RECORDER.set(self)
        return self.adjustments

    def __exit__(self, *_: object) -> None:
        _RECORDER.reset(self._token)


# A request's tasks and worker threads all inherit it, so the code that adjusts needs no argument for it.
_RECORDER: ContextVar[recording | None] = ContextVar("recorder", default=None)


def adjust(field: str, kind: Kind, cause: str) -> None:
    """`cause` says why the field cannot be honoured as it is, in words that also fit a refusal."""
    if recorder := _RECORDER.get():
        if recorder.strict:
            raise bad_field(field, cause, code="unsupported")
        recorder.adjustments.append(Adjustment(field, kind, cause))


def summarize(adjustments: Iterable[Adjustment], field_names: Mapping[str, str]) -> list[Adjustment]:
    """The few to report, under the client's names for their fields. A hundred images in a history count as one."""
    firsts: dict[tuple[str, Kind], Adjustment] = {}
    for each in adjustments:
        firsts.setdefault((_INDEX.sub("", each.field), each.kind), each)
    reported = []
    for each in list(firsts.values())[:MAX_REPORTED]:
        field = field_names.get(each.field, each.field)
        reported.append(Adjustment(field if _PATH.fullmatch(field) else each.kind, each.kind, each.cause))
    return reported
