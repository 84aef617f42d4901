"""For the APIs that send a conversation in pieces smaller than a turn."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

from tokenway.gateway.dialects.shared.parts import join_parts, parts_of, with_parts
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Message

T = TypeVar("T")


def join_turns(pieces: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message: many templates refuse two in a row. Tool results stay apart."""
    turns = []
    for role, group in groupby(pieces, attrgetter("role")):
        same = list(group)
        if role == "tool":
            turns += same
        else:
            parts = join_parts(filter(None, map(parts_of, same)), "\n\n")
            reasoning = "\n\n".join(piece.reasoning for piece in same if piece.reasoning)
            calls = [call for piece in same for call in piece.tool_calls]
            turns.append(with_parts(Message(role, reasoning=reasoning or None, tool_calls=calls), parts))
    return turns


def required(value: T | None, param: str) -> T:
    """For a field that only some types of item must have."""
    if value is None:
        raise bad_field(param, "this field is required")
    return value
