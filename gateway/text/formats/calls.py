"""Reads tool calls out of a streamed reply, in any syntax."""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property

import msgspec
from msgspec import Struct

from tokenway.gateway.schema import Tool, Toolset
from tokenway.gateway.text.formats.argument_types import ValueSchema
from tokenway.gateway.text.formats.call_headers import ARGUMENTS_KEYS, NAME_KEYS, OTHER_KEYS, Header, HeaderReader
from tokenway.gateway.text.formats.literals import LiteralReader, valid_json
from tokenway.gateway.text.formats.scanner import EVERYTHING, SPACE, Reading, Scanner, run_without
from tokenway.gateway.text.formats.stand_ins import ORDINARY
from tokenway.gateway.text.formats.syntax import CallSyntax, lines_of
from tokenway.gateway.text.formats.tags import TagReader

_SEPARATORS = re.compile(r"[\s,;]*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_SHORTEST_MARKER = 4  # a shorter one, such as `]`, says nothing by itself


class WrittenCall(Struct, eq=False):
    """A call as far as it has been read."""

    tool: Tool | None = None  # None until its name is known, and for a tool that is not on offer
    arguments: list[str] = []  # pieces that join to JSON. They are only ever added to


class Markup(Enum):
    """Text that belongs to calls, and gives none."""

    SYNTAX = auto()  # what stands around calls
    BROKEN_CALL = auto()  # one that is cut short, cannot be read, or names a tool that is not on offer


Piece = WrittenCall | Markup


class CallReader:
    """Reads runs of calls. Text that does not begin one is left unread."""

    def __init__(
        self, scanner: Scanner, syntaxes: Sequence[CallSyntax], toolset: Toolset, restore: Callable[[str], str]
    ) -> None:
        self.current: WrittenCall | None = None  # the call that is being read
        self._scanner = scanner
        self._syntaxes = syntaxes
        self._restore = restore
        allowed = [tool for tool in toolset.tools if toolset.mode != "none" and toolset.only in (None, tool.name)]
        self._headers = HeaderReader(scanner, {tool.name: tool for tool in allowed})
        self._openers = [syntax.opener for syntax in syntaxes if not syntax.at_start]
        self._has_no_more_closers = False

    @cached_property
    def _spare_closers(self) -> list[str]:
        """After its calls, a model may repeat a closer, or write that of another of its syntaxes."""
        closers = {closer.strip() for syntax in self._syntaxes for closer in (*syntax.closers, syntax.value_closer)}
        return sorted(closer for closer in closers if len(closer) >= _SHORTEST_MARKER)

    def sees_opener(self) -> Reading[bool]:
        return (yield from self._scanner.sees(*self._openers))

    def read(self, *, at_start: bool, at_line_start: bool = False) -> Iterator[Piece | None]:
        """Reads one run of calls. It yields None to wait for text, and each piece once its text has been read."""
        scanner = self._scanner
        mark = scanner.mark()
        syntaxes = [syntax for syntax in self._syntaxes if at_start or not syntax.at_start]
        unmistakable = [syntax for syntax in syntaxes if syntax.is_unmistakable]
        is_cut_in_header = False
        for any_name in (False, True):
            for syntax in unmistakable if any_name else syntaxes:
                scanner.has_run_out = False
                if (yield from scanner.marker(syntax.begin)):
                    header = yield from self._headers.read(syntax, any_name=any_name)
                    if header:
                        yield from self._read_run(syntax, header, mark)
                        return
                is_cut_in_header |= scanner.has_run_out and syntax.is_unmistakable
                scanner.back(mark)
        for syntax in unmistakable:
            if (yield from self._read_empty_run(syntax)):
                yield Markup.SYNTAX
                return
        is_cut = is_cut_in_header and (yield from self._read_cut_header(at_line_start=at_line_start))
        if is_cut or (yield from self._read_damaged_header(unmistakable, at_line_start=at_line_start)):
            yield Markup.BROKEN_CALL

    def _read_run(self, syntax: CallSyntax, header: Header | None, mark: int) -> Iterator[Piece | None]:
        """Reads calls for as long as they follow one another. `mark` is where the first one's text begins."""
        scanner = self._scanner
        is_first = True
        while header:
            call = self.current = WrittenCall()
            scanner.has_run_out = False
            is_whole = yield from self._read_call(syntax, header, call)
            is_cut_sequel = scanner.has_run_out and not is_first
            is_first = False
            if not (call.tool or syntax.is_unmistakable or is_cut_sequel):
                self.current = None
                scanner.back(mark)
                return
            yield call if is_whole and call.tool else Markup.BROKEN_CALL
            self.current = None
            if not is_whole:
                yield from self._skip_rest_of_call(syntax)
                yield Markup.SYNTAX
            yield from self._skip(lines_of(syntax.suffix))
            mark = scanner.mark()
            header = yield from self._read_next_header(syntax)
        yield from self._skip(lines_of(syntax.end))
        while (yield from scanner.marker(*self._spare_closers)):
            yield Markup.SYNTAX
        if (yield from self._read_cut_closer(syntax)):
            yield Markup.SYNTAX

    def _read_next_header(self, syntax: CallSyntax) -> Reading[Header | None]:
        scanner = self._scanner
        mark = scanner.mark()
        if syntax.end.strip() and (yield from scanner.sees(syntax.end)):
            return None
        for any_name in (False, True) if syntax.is_unmistakable else (False,):
            if not (yield from scanner.marker(syntax.between)) or not syntax.between.strip():
                yield from scanner.span(_SEPARATORS)
            if header := (yield from self._headers.read(syntax, any_name=any_name)):
                return header
            scanner.back(mark)
        return None

    def _skip(self, markers: Sequence[str]) -> Iterator[Markup | None]:
        """Reads those of these markers that come next. All are optional, since a model may end its turn first."""
        for marker in markers:
            if (yield from self._scanner.marker(marker)):
                yield Markup.SYNTAX

    def _read_call(self, syntax: CallSyntax, header: Header, call: WrittenCall) -> Reading[bool]:
        """Reads a call's arguments into `call`, and says whether they are whole."""
        scanner = self._scanner
        if not header.name:
            return (yield from self._read_object(syntax, call))
        call.tool = self._headers.tool_named(header.name)
        if syntax.arguments == "python":
            return (yield from self._literals(call.arguments).members(")"))
        if (yield from scanner.marker("{")):  # whatever the syntax, a model may fall back to JSON
            reader = self._literals(call.arguments, quote=syntax.quote, is_json=not syntax.quote)
            closers = _clear_closers(syntax)
            is_whole = yield from reader.members("}", or_before=closers)
            return is_whole and (yield from self._read_last_brace(syntax, may_lack_it=not reader.has_inner_object))
        if syntax.arguments != "tags":
            call.arguments.append("{}")
            return (yield from scanner.sees(*syntax.closers[:1]))
        document = (call.tool.parameters if call.tool else None) or {}
        schema = ValueSchema.of([document], document)
        return (yield from TagReader(scanner, syntax, schema, call.arguments, self._restore).read())

    def _read_object(self, syntax: CallSyntax, call: WrittenCall) -> Reading[bool]:
        """Reads the inside of a JSON object that has both the name and the arguments."""
        scanner = self._scanner
        arguments = self._literals(call.arguments, is_json=True)
        closers = _clear_closers(syntax)
        while not (yield from scanner.sees("}", *closers)):
            key = yield from self._read_scalar()
            if not (yield from scanner.marker(":")):
                return False
            if key in ARGUMENTS_KEYS and not call.arguments:
                is_read = yield from self._read_arguments(arguments, call)
            elif key in NAME_KEYS and call.tool is None:
                call.tool = self._headers.tool_named(str((yield from self._read_scalar())))
                is_read = call.tool is not None or syntax.is_unmistakable
            else:
                is_read = key in OTHER_KEYS and (yield from self._literals([]).value())
            if not is_read:
                return False
            yield from scanner.marker(",")
        if not call.arguments:
            call.arguments.append("{}")
        return (yield from self._read_last_brace(syntax, may_lack_it=not arguments.has_inner_object))

    def _read_arguments(self, reader: LiteralReader, call: WrittenCall) -> Reading[bool]:
        """Reads an object, or a string that has one, as in OpenAI's wire format."""
        if (yield from self._scanner.span(SPACE)) == "{":
            return (yield from reader.value())
        start = self._scanner.mark()
        text = yield from self._read_scalar()
        if self._scanner.since(start) == "null" or text == "":
            text = "{}"
        arguments = valid_json(text.strip()) if isinstance(text, str) else None
        if arguments is None or not arguments.startswith("{"):
            return False
        call.arguments.append(arguments)
        return True

    def _read_scalar(self) -> Reading[object]:
        out: list[str] = []
        if (yield from self._scanner.span(SPACE)) in ("{", "[") or not (yield from self._literals(out).value()):
            return None
        try:
            return msgspec.json.decode("".join(out))
        except msgspec.DecodeError:  # a number beyond any range
            return None

    def _read_last_brace(self, syntax: CallSyntax, *, may_lack_it: bool) -> Reading[bool]:
        """Reads the brace that ends a call, and says whether the call does end there.

        With an inner object, a brace that is missing could belong in several places.
        """
        scanner = self._scanner
        if not (yield from scanner.marker("}")):
            return may_lack_it
        if not syntax.terminator.startswith("}"):
            mark = scanner.mark()
            yield from scanner.span(_SPARE_BRACES)
            if "}" not in scanner.since(mark):
                scanner.back(mark)
        return not (yield from scanner.sees('"', ', "'))  # otherwise a brace too many has ended it early

    def _skip_rest_of_call(self, syntax: CallSyntax) -> Reading[None]:
        """Reads on to a closer, or to the end of the reply. A call before that may be one that this call quotes."""
        closers = _clear_closers(syntax)
        if (yield from self.sees_opener()):
            return
        ends = closers or [opener for opener in self._openers if len(opener) >= _SHORTEST_MARKER]
        yield from self._read_up_to(ends)

    def _read_empty_run(self, syntax: CallSyntax) -> Reading[bool]:
        """Reads a control token that opens calls, if the reply ends with no call after it."""
        scanner = self._scanner
        mark = scanner.mark()
        opener = syntax.begin.strip() or syntax.opener
        if opener and not ORDINARY.match(opener) and (yield from scanner.marker(opener)):
            yield from scanner.marker(syntax.end)
            if not (yield from scanner.span(SPACE)):
                return True
        scanner.back(mark)
        return False

    def _read_cut_header(self, *, at_line_start: bool) -> Reading[bool]:
        """Reads the end of a reply that stops inside a call's header, unless that may as well be a word or a sign."""
        scanner = self._scanner
        mark = scanner.mark()
        text = (yield from scanner.read_run(EVERYTHING)).strip()
        is_clear = len(text) >= _SHORTEST_MARKER and (not text[0].isalpha() or "=" in text or "{" in text)
        if is_clear and (scanner.is_cut or at_line_start or text not in self._openers):
            return True
        scanner.back(mark)
        return False

    def _read_cut_closer(self, syntax: CallSyntax) -> Reading[bool]:
        """Reads the end of a reply that has only white space, or the start of what follows or parts calls."""
        scanner = self._scanner
        mark = scanner.mark()
        scanner.has_run_out = False
        yield from scanner.span(SPACE)
        yield from scanner.sees(*syntax.closers, syntax.opener)
        if not scanner.has_run_out:
            scanner.back(mark)
            if not (yield from scanner.marker(syntax.between)):
                yield from scanner.span(_SEPARATORS)
            yield from self._headers.read(syntax, any_name=False)
        if not scanner.has_run_out:
            scanner.back(mark)
            return False
        yield from scanner.span(EVERYTHING)
        return True

    def _read_damaged_header(self, syntaxes: Sequence[CallSyntax], *, at_line_start: bool) -> Reading[bool]:
        """Reads from an opener to its closer, where the text between is no call. Inside a line, it may be prose."""
        scanner = self._scanner
        mark = scanner.mark()
        for syntax in syntaxes:
            opener = syntax.opener.split()[0] if syntax.opener else ""
            closer = "".join(syntax.closers[-1:])
            is_plain_opener = len(opener) >= _SHORTEST_MARKER and not opener[0].isalpha()
            if not is_plain_opener or len(closer) < _SHORTEST_MARKER or self._has_no_more_closers:
                continue
            if (at_line_start or not ORDINARY.match(opener)) and (yield from scanner.marker(opener)):
                if (yield from self._read_up_to([closer])):
                    return (yield from scanner.marker(closer))
                self._has_no_more_closers = True  # so that no later opener looks through the rest again
                scanner.back(mark)
        return False

    def _read_up_to(self, markers: Sequence[str]) -> Reading[bool]:
        """Reads until one of `markers` is next, or else to the end of the reply."""
        scanner = self._scanner
        others = run_without("".join(marker[0] for marker in markers))
        while (yield from scanner.span(others)):
            if (yield from scanner.sees(*markers)):
                return True
            scanner.step()
        return False

    def _literals(self, out: list[str], *, quote: str = "", is_json: bool = False) -> LiteralReader:
        return LiteralReader(self._scanner, out, self._restore, quote=quote, is_json=is_json)


def _clear_closers(syntax: CallSyntax) -> list[str]:
    return [closer for closer in syntax.closers if len(closer) >= _SHORTEST_MARKER]
