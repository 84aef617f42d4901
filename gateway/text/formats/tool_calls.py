"""Reads tool calls out of a streamed reply."""

import re
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from tokenway.gateway.schema import ToolCall, Toolset
from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner
from tokenway.gateway.text.formats.tool_formats import ToolFormat

MAX_NESTING = 200

_NAME = re.compile(r"[^\s\[\]{}]*")
_SEPARATORS = re.compile(r"[\s,;]*")
_INSIDE_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9+\-.Etruefalsn]*")


class _WrittenCall(Struct, forbid_unknown_fields=True):
    """With any other key it is not taken for a call, because that key would be lost."""

    name: str
    arguments: Raw = Raw()
    parameters: Raw = Raw()
    id: str | int | None = None
    type: str | None = None


_KEYS = [f'"{key}"' for key in _WrittenCall.__struct_fields__]


class CallReader:
    def __init__(self, format: ToolFormat, toolset: Toolset) -> None:
        self.format = format
        self._toolset = toolset
        self._names = {
            tool.name for tool in toolset.tools if toolset.mode != "none" and toolset.only in (None, tool.name)
        }

    def needs_no_opener(self, first_character: str) -> bool:
        return self._toolset.mode == "required" or (self.format.bare and first_character == "{")

    def read(self, scanner: Scanner, found: Callable[[ToolCall], None]) -> Reading[bool]:
        """Read calls for as long as they follow one another. True if no more are allowed."""
        format = self.format
        markers = [format.opener, format.closer] if format.closer else [format.opener]
        while True:
            if in_list := (yield from scanner.span(SPACE)) == "[":
                scanner.step()
            while True:
                as_object = (yield from scanner.span(SPACE)) == "{"
                call = yield from (_read_call_as_object(scanner) if as_object else _read_call_by_name(scanner, format))
                if call is None or call[0] not in self._names:
                    return False
                scanner.take()
                found(ToolCall(*call, format.new_id()))
                if not self._toolset.parallel:
                    return True
                if (yield from scanner.span(_SEPARATORS)) != "{":
                    break
                scanner.take()
            if in_list and (yield from scanner.marker("]")):
                scanner.take()
            while True:
                if not (yield from scanner.span(SPACE)):
                    scanner.take()
                    return False
                marker = yield from scanner.marker(*markers)
                if marker is None:
                    return False
                if marker == format.opener:
                    break
                scanner.take()


def _read_call_as_object(scanner: Scanner) -> Reading[tuple[str, str] | None]:
    start = scanner.mark()
    scanner.step()
    yield from scanner.span(SPACE)
    # The first key gives away most JSON that is an answer and not a call, which then streams.
    if not (yield from scanner.marker(*_KEYS)) or not (yield from _read_to_closing_bracket(scanner)):
        return None
    try:
        call = msgspec.json.decode(scanner.since(start), type=_WrittenCall)
        if call.arguments and call.parameters:
            return None
        arguments = bytes(call.arguments or call.parameters).decode() or "{}"
        if arguments.startswith('"'):  # written as OpenAI's wire format has it
            arguments = msgspec.json.decode(arguments, type=str)
    except msgspec.DecodeError:
        return None
    return (call.name, arguments) if _is_object(arguments) else None


def _read_call_by_name(scanner: Scanner, format: ToolFormat) -> Reading[tuple[str, str] | None]:
    if not (format.arguments_marker and format.id_marker):
        return None
    start = scanner.mark()
    yield from scanner.span(_NAME)
    name = scanner.since(start)
    marker = yield from scanner.marker(format.arguments_marker, format.id_marker)
    if marker == format.id_marker:
        yield from scanner.span(_NAME)
        marker = yield from scanner.marker(format.arguments_marker)
    if marker is None or (yield from scanner.span(SPACE)) != "{":
        return None
    start = scanner.mark()
    scanner.step()
    if (yield from _read_to_closing_bracket(scanner)) and _is_object(arguments := scanner.since(start)):
        return name, arguments
    return None


def _read_to_closing_bracket(scanner: Scanner) -> Reading[bool]:
    """Gives up at the first character that JSON cannot have there, so that a broken call does not hide the next."""
    depth = 1
    while 0 < depth <= MAX_NESTING:
        character = yield from scanner.span(_BETWEEN_STRINGS)
        if character not in ("{", "[", "]", "}", '"'):
            return False
        scanner.step()
        if character != '"':
            depth += 1 if character in "{[" else -1
            continue
        while (character := (yield from scanner.span(_INSIDE_STRING))) == "\\":
            scanner.step()
            if (yield from scanner.peek()):
                scanner.step()
        if character != '"':
            return False
        scanner.step()
    return depth == 0


def _is_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict[str, Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
