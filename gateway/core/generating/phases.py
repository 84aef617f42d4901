"""The ways in which the next tokens of an answer can be made. `steering.py` chooses among them."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.backends import Constraint
from tokenway.gateway.schema import ToolCall


class Free(Struct, frozen=True):
    """The model writes what it likes."""

    may_end: bool = True  # otherwise the tokens that would end its turn are barred


class Constrained(Struct, frozen=True):
    """The model writes under a grammar, to the end of the answer."""

    constraint: Constraint


class Written(Struct, frozen=True):
    """The gateway adds these tokens itself."""

    start: int  # how many tokens come before them
    ids: Sequence[int]


class Forced(Struct, frozen=True):
    """The model is made to call tools, to the end of the answer."""

    text_before: str  # what stands between the answer so far and the first call, such as a line break
    calls_kept: Sequence[ToolCall] = ()  # calls that the model has made already, and that come first as they are
    function: str | None = None  # the one to call next, if that is settled


Phase = Free | Constrained | Written | Forced
