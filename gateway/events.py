"""An answer as events in the order written. Every wire format, whole or streamed, is a projection of these."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from tokenway.backends import Score
from tokenway.gateway.schema import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
Intervention = Literal["broken_call_dropped", "looping_thought_ended"]  # a metric's label


class Entry(Struct, frozen=True, gc=False):
    """A token of the answer, with its logprobs."""

    id: int
    score: Score
    offset: int  # of the character that its first byte belongs to, in the generated text


class Event(Struct, gc=False):
    text: str = ""
    ids: Sequence[int] = ()  # every token that counts in the usage is in one event, the end-of-turn token too
    entries: Sequence[Entry] = ()  # when logprobs were asked for
    index: int = 0  # of its choice: prompt by prompt, then choice by choice


class Content(Event):
    """The text is empty for tokens that show nothing, or nothing yet."""


class Reasoning(Event):
    pass


class Call(Event, kw_only=True):
    call: ToolCall  # whole


class CallPiece(Event, kw_only=True):
    """In a stream: more of a long call. Its `Call` follows the last piece, unless the answer ends with "length"."""

    call: ToolCall  # with only the arguments' next characters


class PromptScores(Event, kw_only=True):
    """A choice's first event, when it was asked for."""

    scores: Sequence[Score]  # of prompt[1:]


class Rollout(Struct, frozen=True):
    extends: bool | None  # the prompt begins with the last answer's prompt and ids; null if it holds no answer
    checkpoint: str | None
    weight_versions: Sequence[str]  # in the order used
    trajectory_digest: str  # of the prompt's ids and the answer's


class Finish(Event, kw_only=True):
    """A choice's last event."""

    reason: FinishReason
    stop_string: str | None = None
    checkpoint: str = ""  # the label of the weights that wrote the answer
    rollout: Rollout | None = None


class Folded(Struct, frozen=True):
    """One choice's events, for the wire formats that keep no order between their kinds."""

    content: str
    reasoning: str
    calls: list[ToolCall]
    ids: list[int]
    entries: list[Entry]
    finish: FinishReason
    checkpoint: str
    rollout: Rollout | None


def fold(events: Sequence[Event]) -> Folded:
    last = events[-1]
    assert isinstance(last, Finish)
    calls = [event.call for event in events if isinstance(event, Call)]
    content, reasoning = text_of(events, Content), text_of(events, Reasoning)
    return Folded(content, reasoning, calls, *_tokens_of(events), last.reason, last.checkpoint, last.rollout)


def coalesce(events: Iterable[Event]) -> list[Event]:
    """One choice's events, with each run of content or of reasoning as one."""
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run = list(group)
        if len(run) > 1 and kind in (Content, Reasoning):
            run = [kind("".join([event.text for event in run]), *_tokens_of(run), run[0].index)]
        joined += run
    return joined


def text_of(events: Iterable[Event], kind: type[Event]) -> str:
    return "".join([event.text for event in events if type(event) is kind])


def _tokens_of(events: Iterable[Event]) -> tuple[list[int], list[Entry]]:
    ids: list[int] = []
    entries: list[Entry] = []
    for event in events:
        ids += event.ids
        entries += event.entries
    return ids, entries
