"""Reads tool calls out of a streamed reply, in any syntax."""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec import Raw, Struct

from tokenway.gateway.schema import Tool, Toolset
from tokenway.gateway.text.formats.argument_types import typed, types_of
from tokenway.gateway.text.formats.literals import LiteralReader, as_object, read_raw, skip_json, valid_json
from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner
from tokenway.gateway.text.formats.stand_ins import ORDINARY
from tokenway.gateway.text.formats.syntax import PLACEHOLDER, CallSyntax

_MOST_SKIPPED = 100  # characters of an {id}, an {any} or a {type}
_LONGEST_KEY = 256
_SEPARATORS = re.compile(r"[\s,;]*")
_NAME_IN_JSON = re.compile(r'name"\s*:\s*"([^"]{1,256})"')
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)

Found = tuple[str, str]  # a call's name and arguments


class _Header(Struct, frozen=True):
    name: str = ""  # not known yet in an {object}
    start: int = 0  # the mark at which that begins


class _WrittenCall(Struct, forbid_unknown_fields=True):
    """With any other key it is not taken for a call, because that key would be lost."""

    name: str = ""
    tool_name: str = ""
    arguments: Raw = Raw()
    parameters: Raw = Raw()
    id: str | int | None = None
    tool_call_id: str | int | None = None
    type: str | None = None


_KEYS = [f'"{key}"' for key in _WrittenCall.__struct_fields__]


class CallReader:
    """A syntax that fails before a tool's name leaves the text unread, for the next one to try."""

    def __init__(
        self, scanner: Scanner, syntaxes: Sequence[CallSyntax], toolset: Toolset, restore: Callable[[str], str]
    ) -> None:
        self.unfinished: str | None = None  # the name of the call that is being read or did not parse; "" if not known
        self._scanner, self._syntaxes, self._restore = scanner, syntaxes, restore
        self._tools = {
            tool.name: tool for tool in toolset.tools if toolset.mode != "none" and toolset.only in (None, tool.name)
        }
        self._names = {name.lower(): name for name in self._tools}
        self._sorted_names = sorted(self._names)

    def read(self, *, at_start: bool) -> Iterator[Found | bool | None]:
        """Read one run of calls. Yields None to wait, each call, and True after text that is only syntax."""
        scanner, mark = self._scanner, self._scanner.mark()
        for syntax in self._syntaxes:
            if (at_start or not syntax.at_start) and (yield from scanner.marker(syntax.begin)):
                if header := (yield from self._read_header(syntax)):
                    yield from self._read_run(syntax, header)
                    return
                scanner.back(mark)
        for syntax in self._syntaxes:
            if (yield from self._read_empty_run(syntax)):
                yield True
                return

    def _read_empty_run(self, syntax: CallSyntax) -> Reading[bool]:
        """A control token that opens calls, with none after it, is no text for a client."""
        scanner, mark, opener = self._scanner, self._scanner.mark(), syntax.begin.strip() or syntax.opener
        if opener and not ORDINARY.match(opener) and (yield from scanner.marker(opener)):
            yield from scanner.marker(syntax.end)
            if not (yield from scanner.span(SPACE)):
                return True
        scanner.back(mark)
        return False

    def _read_run(self, syntax: CallSyntax, header: _Header | None) -> Iterator[Found | bool | None]:
        scanner = self._scanner
        while header:
            self.unfinished = header.name
            call = yield from (self._read_call(syntax, header.name) if header.name else self._read_object(header.start))
            if call is None:
                return
            self.unfinished = None
            yield call
            yield from self._skip(syntax.suffix)
            header = yield from self._read_next_header(syntax)
        yield from self._skip(syntax.end)
        mark = scanner.mark()
        if (yield from scanner.span(SPACE)):
            scanner.back(mark)
        else:
            yield True

    def _read_next_header(self, syntax: CallSyntax) -> Reading[_Header | None]:
        scanner, mark = self._scanner, self._scanner.mark()
        if syntax.end.strip() and (yield from scanner.sees(syntax.end)):
            return None
        if not (yield from scanner.marker(syntax.between)) or not syntax.between.strip():
            yield from scanner.span(_SEPARATORS)
        if not (header := (yield from self._read_header(syntax))):
            scanner.back(mark)
        return header

    def _skip(self, syntax: str) -> Iterator[bool | None]:
        """What follows a call is optional, since a model may end its turn first."""
        for word in syntax.split():
            if not (yield from self._scanner.marker(word)):
                return
            yield True

    def _read_header(self, syntax: CallSyntax) -> Reading[_Header | None]:
        """A call up to its arguments, or the first key of an {object}."""
        scanner, name = self._scanner, None
        first, *parts = PLACEHOLDER.split(syntax.call)
        if not (yield from scanner.marker(first)):
            return None
        for slot, following in zip(parts[::2], parts[1::2], strict=True):
            if slot == "object":
                yield from scanner.span(SPACE)
                start = scanner.mark()
                # The first key gives away most JSON that is an answer and not a call, which then streams.
                is_call = (yield from scanner.exactly("{")) and (yield from scanner.marker(*_KEYS))
                return _Header(start=start) if is_call else None
            if slot == "name":
                if not ((name := (yield from self._read_name())) and (yield from scanner.marker(following))):
                    return None
            elif slot != "arguments" and (yield from scanner.until(following, ORDINARY, _MOST_SKIPPED)) is None:
                return None
        return _Header(name) if name else None

    def _read_name(self) -> Reading[str | None]:
        scanner, names, seen = self._scanner, self._sorted_names, ""
        character = yield from scanner.span(SPACE)
        while character:
            longer = (seen + character).lower()
            if not "".join(names[(at := bisect_left(names, longer)) : at + 1]).startswith(longer):
                break
            scanner.step()
            seen += character
            character = yield from scanner.peek()
        return self._known(seen)

    def _known(self, name: str) -> str | None:
        """Small models get a name's letter case wrong."""
        return name if name in self._tools else self._names.get(name.lower())

    def _read_object(self, start: int) -> Reading[Found | None]:
        whole = yield from skip_json(self._scanner)
        text = self._restore(self._scanner.since(start))
        if named := _NAME_IN_JSON.search(text):
            self.unfinished = self._known(named[1]) or ""
        try:
            call = msgspec.json.decode((whole and valid_json(text)) or "", type=_WrittenCall)
            arguments = bytes(call.arguments or call.parameters).decode() or "{}"
            if arguments.startswith('"'):  # written as OpenAI's wire format has it
                arguments = msgspec.json.decode(arguments, type=str).strip()
        except msgspec.DecodeError:
            return None
        name, checked = self._known(call.name or call.tool_name), valid_json(arguments)
        is_call = checked and checked.startswith("{") and not (call.arguments and call.parameters)
        return (name, checked) if name and checked and is_call else None

    def _read_call(self, syntax: CallSyntax, name: str) -> Reading[Found | None]:
        scanner, arguments = self._scanner, None
        if syntax.arguments == "tags":
            arguments = yield from self._read_tags(syntax, self._tools[name])
        elif syntax.arguments == "python":
            arguments = yield from LiteralReader(scanner).members(")")
        elif (yield from scanner.span(SPACE)) != "{":
            return None
        elif syntax.arguments == "quoted":
            arguments = yield from LiteralReader(scanner, syntax.quote).value()
        else:
            start = scanner.mark()
            scanner.step()
            if (yield from skip_json(scanner)):
                arguments = valid_json(self._restore(scanner.since(start)))
        return None if arguments is None else (name, self._restore(arguments))

    def _read_tags(self, syntax: CallSyntax, tool: Tool) -> Reading[str | None]:
        scanner, members, schema = self._scanner, dict[str, str](), tool.parameters or {}
        before, after = syntax.argument.split("{value}")
        opener, *parts = PLACEHOLDER.split(before)
        properties = listed if isinstance(listed := schema.get("properties"), dict) else {}
        closed = True
        while closed and not (yield from scanner.sees(syntax.terminator)):
            if not (yield from scanner.marker(opener)):
                return None
            slots = {}
            for slot, following in zip(parts[::2], parts[1::2], strict=True):
                if (text := (yield from scanner.until(following, ORDINARY, _LONGEST_KEY))) is None:
                    return None
                slots[slot] = text.strip()
            key, closer = slots["key"], after.replace("{key}", slots["key"]).strip()
            key = key if key in properties else html.unescape(key)  # as an attribute's value may be escaped
            start = scanner.mark()
            text = yield from read_raw(scanner, closer, opener, syntax.terminator)
            if not (closed := text is not None):
                text = _left_open(scanner.since(start), closer, syntax)
            if text is None:
                return None
            # Only the white space that the syntax puts around every value goes: the rest may be a file's indentation.
            text = text.removeprefix(before[len(before.rstrip()) :]).removesuffix(
                after[: len(after) - len(after.lstrip())]
            )
            types = types_of(properties.get(key), schema)
            if "type" in slots:
                types = {"string"} if slots["type"] in ("true", "string") else types - {"string"}
            text = self._restore(text)
            members[key] = typed(cdata[1] if (cdata := _CDATA.fullmatch(text)) and syntax.cdata else text, types)
        return as_object(members)


def _left_open(rest: str, closer: str, syntax: CallSyntax) -> str | None:
    """The last value, where a model has left out its closer and gone on to end the call and the reply."""
    for word in reversed((syntax.suffix + " " + syntax.end).split()):
        if not (rest := rest.rstrip()).endswith(word):
            return None
        rest = rest.removesuffix(word)
    return None if closer in rest else rest
