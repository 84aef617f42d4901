"""Ways to rewrite a conversation that a template would refuse or lose part of. None of them drops any text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from tokenway.gateway.schema import Message, ToolCall

Turns = list[Message]
WriteCalls = Callable[[Sequence[ToolCall]], str]
# A small model repeats a result that stands between tags, and calls again unless it is told that it may answer.
_RESULT, _AFTER_RESULTS = "The function returned:\n", "If that is all you need, answer me in plain words."


def name_results(turns: Turns) -> Turns:
    names = {call.id: call.name for turn in turns for call in turn.tool_calls}
    return [replace(it, name=it.name or names.get(it.tool_call_id or "")) if it.role == "tool" else it for it in turns]


def one_call_each(turns: Turns) -> Turns:
    """Each call becomes a turn, followed by its result."""
    fitted = []
    for turn, results in _with_results(turns):
        if len(turn.tool_calls) <= 1:
            fitted += [turn, *results]
            continue
        for i, call in enumerate(turn.tool_calls):
            fitted.append(Message("assistant", tool_calls=[call]) if i else replace(turn, tool_calls=[call]))
            fitted += results[i : i + 1]
        fitted += results[len(turn.tool_calls) :]
    return fitted


def reasoning_in_content(turns: Turns, opener: str, closer: str) -> Turns:
    """Only since the user last spoke, since these models are trained without the thoughts of earlier rounds."""
    fitted = list(turns)
    for i in reversed(range(len(turns))):
        turn = turns[i]
        if turn.role == "user":
            break
        if turn.reasoning:
            fitted[i] = replace(turn, content=opener + turn.reasoning + closer + turn.content, reasoning=None)
    return fitted


def text_before_calls(turns: Turns) -> Turns:
    """What is said beside calls becomes a turn of its own."""
    return [
        part
        for turn in turns
        for part in (
            [Message(turn.role, turn.content), replace(turn, content="")] if _speaks_and_calls(turn) else [turn]
        )
    ]


def text_into_result(turns: Turns) -> Turns:
    fitted = []
    for turn, results in _with_results(turns):
        if _speaks_and_calls(turn) and results:
            results[0] = replace(
                results[0], content=_joined(f"[With the call, you said: {turn.content}]", results[0].content)
            )
            turn = replace(turn, content="")
        fitted += [turn, *results]
    return fitted


def text_into_reasoning(turns: Turns) -> Turns:
    return [
        replace(it, content="", reasoning=_joined(it.reasoning, it.content))
        if _speaks_and_calls(it) and it.reasoning
        else it
        for it in turns
    ]


def calls_as_text(turns: Turns, write: WriteCalls) -> Turns:
    return [
        replace(it, content=_joined(it.content, write(it.tool_calls), by="\n"), tool_calls=()) if it.tool_calls else it
        for it in turns
    ]


def results_as_user(turns: Turns) -> Turns:
    fitted: Turns = []
    for is_user_side, group in groupby(turns, lambda turn: turn.role in ("tool", "user")):
        run = list(group)
        if is_user_side and any(turn.role == "tool" for turn in run):
            texts = [_RESULT + it.content if it.role == "tool" else it.content for it in run]
            run = [Message("user", _joined(*texts, _AFTER_RESULTS if run[-1].role == "tool" else None))]
        fitted += run
    return fitted


def join_opening_system(turns: Turns) -> Turns:
    count = _opening_systems(turns)
    return [_merged(turns[:count]), *turns[count:]] if count > 1 else turns


def late_system_as_user(turns: Turns) -> Turns:
    """It stays where it is, so that the turns before it keep their cached prefix."""
    count = _opening_systems(turns)
    return [replace(it, role="user") if it.role == "system" and i >= count else it for i, it in enumerate(turns)]


def system_into_user(turns: Turns) -> Turns:
    if not (count := _opening_systems(turns)):
        return turns
    count += count < len(turns) and turns[count].role == "user"
    return [replace(_merged(turns[:count]), role="user"), *turns[count:]]


def user_into_result(turns: Turns) -> Turns:
    fitted: Turns = []
    for turn in turns:
        if turn.role == "user" and fitted and fitted[-1].role == "tool":
            turn = replace(fitted[-1], content=_joined(fitted.pop().content, turn.content))
        fitted.append(turn)
    return fitted


def user_first(turns: Turns) -> Turns:
    count = _opening_systems(turns)
    return (
        turns
        if count < len(turns) and turns[count].role == "user"
        else [*turns[:count], Message("user"), *turns[count:]]
    )


def join_neighbours(turns: Turns, role: str) -> Turns:
    runs = (list(group) for _, group in groupby(turns, lambda turn: turn.role))
    return [turn for run in runs for turn in ([_merged(run)] if run[0].role == role and len(run) > 1 else run)]


def _speaks_and_calls(turn: Message) -> bool:
    return bool(turn.tool_calls and turn.content.strip())


def _with_results(turns: Turns) -> Iterator[tuple[Message, Turns]]:
    starts = [i for i, turn in enumerate(turns) if turn.role != "tool" or not i]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        yield turns[start], turns[start + 1 : end]


def _opening_systems(turns: Turns) -> int:
    return next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))


def _merged(turns: Turns) -> Message:
    return replace(
        turns[0],
        content=_joined(*(turn.content for turn in turns)),
        reasoning=_joined(*(turn.reasoning for turn in turns)) or None,
        tool_calls=[call for turn in turns for call in turn.tool_calls],
    )


def _joined(*texts: str | None, by: str = "\n\n") -> str:
    return by.join(filter(None, texts))
