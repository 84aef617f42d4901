"""Tools that are not plain functions, and choosing among tools."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.schema import Tool

_INPUT_OPENING = re.compile(r'\{\s*"input"\s*:\s*"')
_INSIDE_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class Grammar(Struct, omit_defaults=True):
    syntax: str | None = None
    definition: str | None = None


def custom_tool(
    name: str, description: str | None, grammar: Grammar | None, param: str, adjustments: Adjustments
) -> Tool:
    """A tool that takes free text. Models are trained on functions, so it becomes one with a single argument."""
    if grammar and grammar.definition:
        adjustments.add(
            f"{param}.format", "grammar", "a custom tool's grammar can be shown to the model, but not enforced"
        )
        rule = f"`input` must follow this {grammar.syntax or 'lark'} grammar:\n{grammar.definition}"
        description = f"{description}\n\n{rule}" if description else rule
    return Tool(name, description, _CUSTOM_PARAMETERS)


def custom_arguments(text: str) -> str:
    return encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool. A model may give the one argument another name, such as `patch`."""
    given = msgspec.json.decode(arguments, type=dict[str, Any])
    text = next(iter(given.values())) if len(given) == 1 else given.get("input")
    return text if isinstance(text, str) else arguments


def leave_out_hosted(tool_type: str, param: str, adjustments: Adjustments) -> None:
    adjustments.add(param, "hosted_tool", _not_hosted(tool_type))


def forced_hosted(tool_type: str, param: str) -> InvalidRequestError:
    return bad_field(param, _not_hosted(tool_type), code="unsupported")


def allowed_tools(offered: Sequence[Tool], names: Collection[str]) -> list[Tool]:
    if unknown := set(names).difference(tool.name for tool in offered):
        raise bad_field("tool_choice", f"there is no function named {min(unknown)!r:.100} in `tools`")
    return [tool for tool in offered if tool.name in names]


def _not_hosted(tool_type: str) -> str:
    return f"{tool_type!r:.60} is not supported: the only tools are those that the client defines and runs"


class CallStream:
    """Makes what a client is sent of one call's pieces: the arguments, or for a custom tool the text inside them."""

    def __init__(self, *, is_custom: bool) -> None:
        self._is_custom = is_custom
        self._unread = ""  # of a custom tool's arguments
        self._is_inside_input = False
        self._sent = 0  # characters

    def add(self, arguments: str) -> str:
        """Gives the text to send for a further piece of the arguments."""
        text = self._more_input(arguments) if self._is_custom else arguments
        self._sent += len(text)
        return text

    def rest(self, whole_arguments: str) -> str:
        """Gives the text that is still to be sent, once the call is complete."""
        return (custom_input(whole_arguments) if self._is_custom else whole_arguments)[self._sent :]

    def _more_input(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_inside_input:
            opening = _INPUT_OPENING.match(self._unread)
            if opening is None:
                return ""
            self._unread = self._unread[opening.end() :]
            self._is_inside_input = True
        inside = _INSIDE_STRING.match(self._unread)  # a piece never ends inside an escape
        assert inside
        self._unread = self._unread[inside.end() :]
        return msgspec.json.decode(f'"{inside[0]}"', type=str)
