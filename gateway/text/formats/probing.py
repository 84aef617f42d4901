"""Learns what a template refuses or drops, by rendering small conversations with it."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenway.gateway.schema import Message, Tool, ToolCall
from tokenway.gateway.text.formats.rendering import Fix, Renderer

# Every text that has to show in a rendering is a word like these, which no template has of its own.
_WORD = re.compile(r"[a-z]+_probe")
QUESTION, THOUGHT, ANSWER, RESULT = "question_probe", "thought_probe", "answer_probe", "result_probe"
_PROPERTIES = {
    "place": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "When."},
}
TOOL = Tool("forecast", "purpose_probe", {"type": "object", "properties": _PROPERTIES, "required": ["place"]})
CALLS = [
    ToolCall(TOOL.name, '{"days": 2, "place": "first_probe"}', "probe0001"),
    ToolCall(TOOL.name, '{"days": 3, "place": "second_probe"}', "probe0002"),
]
USER, REPLY = Message("user", QUESTION), Message("assistant", ANSWER)
_SYSTEM, _RULE, _MORE = (
    Message("system", "system_probe"),
    Message("system", "rule_probe"),
    Message("user", "more_probe"),
)


def tool_loop(calls: Sequence[ToolCall], text: str = "", reasoning: str | None = None) -> list[Message]:
    results = [Message("tool", "r" * i + RESULT, tool_call_id=call.id) for i, call in enumerate(calls)]
    return [USER, Message("assistant", text, reasoning=reasoning, tool_calls=calls), *results]


Choices = Sequence[Sequence[Fix]]
_ONE_CALL = tool_loop(CALLS[:1])
_SPELLINGS_OF_CALLS: Choices = [
    (*arguments, *content, *names)
    for names in ((), ("named results",))
    for content in ((), ("null beside calls",))
    for arguments in ((), ("arguments as text",))
]
# Each conversation, with the fixes to try on it in turn. A later one counts on those that were taken before it.
_OF_TURNS: Sequence[tuple[list[Message], Choices]] = [
    ([USER], [("content as parts",), ("always a list of tools",), ("functions as text",)]),
    ([_SYSTEM, USER], [("system into user",)]),
    ([USER, _MORE], [("one user",)]),
    ([USER, REPLY, Message("assistant", "again_probe"), _MORE], [("one assistant",)]),
    ([_SYSTEM, _RULE, USER], [("one system",)]),
    ([_SYSTEM, USER, REPLY, _MORE, _RULE], [("late system as user",)]),
    ([USER, _RULE, REPLY, _MORE], [("late system as user",)]),
    ([_SYSTEM, REPLY, USER], [("user first",)]),
    ([_SYSTEM], [("user first",)]),
]
_OF_TOOLS: Sequence[tuple[list[Message], Choices]] = [
    (_ONE_CALL, [*_SPELLINGS_OF_CALLS, ("calls as text",), ("calls as text", "results as user")]),
    (tool_loop(CALLS), [("one call each",)]),
    (tool_loop(CALLS[:1], "text_probe"), [("text before calls",), ("text into result",)]),
    (tool_loop(CALLS[:1], "text_probe", "a thought"), [("text into reasoning",)]),
    ([_SYSTEM, *_ONE_CALL], [("system into user",)]),
    ([*_ONE_CALL, _MORE], [("user into result",)]),
    ([*_ONE_CALL, _RULE], [("late system as user",), ("late system as user", "user into result")]),
]
_LISTINGS: Choices = [("xml_tools",), ("tools in system",), ("described tools",)]
# For a conversation that the template refuses in spite of all that.
LAST_RESORTS: Choices = [
    ("complete tools",),
    ("one system", "late system as user", "user first", "one user", "one assistant"),
    ("one system", "late system as user", "user first", "one user", "one assistant", "described tools"),
    (
        "one system",
        "late system as user",
        "user first",
        "one user",
        "one assistant",
        "described tools",
        "calls as text",
        "results as user",
    ),
]


def rendering(renderer: Renderer, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
    """Empty if the template refuses."""
    try:
        turns = renderer.fitted(messages, tools)[0]
        return renderer.render(turns, tools, {"add_generation_prompt": True, **variables})
    except Exception:
        return ""


def fit_to_turns(renderer: Renderer, tools: Sequence[Tool] = ()) -> Renderer:
    for messages, choices in _OF_TURNS:
        renderer = _mended(renderer, messages, tools, choices)
    return renderer


def fit_to_calls(renderer: Renderer) -> Renderer:
    """Only the spelling in which the template takes calls, if it takes any."""
    return _mended(
        renderer, [*_ONE_CALL[:2], Message("tool", "done", tool_call_id=CALLS[0].id)], [TOOL], _SPELLINGS_OF_CALLS
    )


def fit_to_tools(renderer: Renderer) -> Renderer:
    listings = (renderer.plus(*fixes) for fixes in [(), *_LISTINGS])
    renderer = next((it for it in listings if str(TOOL.description) in rendering(it, [USER], [TOOL])), renderer)
    for messages, choices in _OF_TOOLS:
        renderer = _mended(renderer, messages, [TOOL], choices)
    return renderer


def _mended(renderer: Renderer, messages: list[Message], tools: Sequence[Tool], choices: Choices) -> Renderer:
    """With the first of `choices` that makes it show every word, if it needs one and one does."""
    words = _WORD.findall(msgspec.json.encode(messages).decode())
    for fixes in [(), *choices]:
        text = rendering(candidate := renderer.plus(*fixes), messages, tools)
        # A template that prints our list of parts, or quotes our JSON, has not understood it.
        if all(word in text for word in words) and "'type': 'text'" not in text and '"{\\"days' not in text:
            return candidate
    return renderer
