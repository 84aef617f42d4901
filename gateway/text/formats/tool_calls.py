"""Finds the tool calls in a streamed reply."""

import re

import msgspec
from msgspec import Raw, Struct

from tokenway.gateway.schema import ToolCall, Toolset
from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner, drain
from tokenway.gateway.text.formats.tool_formats import ToolFormat
from tokenway.gateway.text.formats.tool_prompts import describe_tools, forced_call_schema

__all__ = ["CallParser", "describe_tools", "forced_call_schema"]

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


class CallParser:
    """Text is held back only while it may be a call. If it turns out not to be, it is content."""

    def __init__(self, format: ToolFormat, toolset: Toolset) -> None:
        self.done = False  # the one call that was allowed is complete, and nothing after it is read
        self._format = format
        self._toolset = toolset
        self._names = {
            tool.name for tool in toolset.tools if toolset.mode != "none" and toolset.only in (None, tool.name)
        }
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._scanner = Scanner()
        self._parser = self._read_reply()

    def feed(self, text: str) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are certain by now."""
        self._scanner.resume(self._parser, text)
        return self._collect()

    def flush(self) -> tuple[str, list[ToolCall]]:
        """Whatever was held back, once the reply has ended."""
        self._scanner.resume(self._parser, "", last=True)
        return self._collect()

    def _collect(self) -> tuple[str, list[ToolCall]]:
        calls, self._calls = self._calls, []
        return drain(self._content), calls

    def _read_reply(self) -> Reading[None]:
        scanner, opener = self._scanner, self._format.opener
        plain = re.compile(f"[^{re.escape(opener[0])}]*")
        following = yield from scanner.span(SPACE)
        needs_no_opener = self._toolset.mode == "required" or (self._format.bare and following == "{")
        if needs_no_opener or (yield from scanner.marker(opener)):
            yield from self._read_calls()
        while not self.done:
            at_marker = scanner.advance(plain)
            self._content.append(scanner.take())
            if not at_marker:
                if not (yield from scanner.peek()):
                    return
            elif (yield from scanner.marker(opener)):
                yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        """Read calls for as long as they follow one another. What is then left held is content."""
        scanner, format = self._scanner, self._format
        markers = [format.opener, format.closer] if format.closer else [format.opener]
        while True:
            if in_list := (yield from scanner.span(SPACE)) == "[":
                scanner.step()
            while True:
                if not (yield from self._read_call()) or self.done:
                    return
                if (yield from scanner.span(_SEPARATORS)) != "{":
                    break
                scanner.take()
            if in_list and (yield from scanner.marker("]")):
                scanner.take()
            while True:
                if not (yield from scanner.span(SPACE)):
                    scanner.take()
                    return
                marker = yield from scanner.marker(*markers)
                if marker is None:
                    return
                if marker == format.opener:
                    break
                scanner.take()

    def _read_call(self) -> Reading[bool]:
        if (yield from self._scanner.span(SPACE)) == "{":
            found = yield from self._read_call_as_object()
        else:
            found = yield from self._read_call_by_name()
        if found is None or found[0] not in self._names:
            return False
        self._scanner.take()
        self._calls.append(ToolCall(*found, self._format.new_id()))
        self.done = not self._toolset.parallel
        return True

    def _read_call_as_object(self) -> Reading[tuple[str, str] | None]:
        scanner = self._scanner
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

    def _read_call_by_name(self) -> Reading[tuple[str, str] | None]:
        scanner, format = self._scanner, self._format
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
