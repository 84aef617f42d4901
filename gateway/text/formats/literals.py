"""Reads values as models write them: JSON, Python's literals, or JSON with bare keys and quotes of its own.

Each reader returns JSON text, or None at the first character that cannot be there, so that a broken call does not hide
the next.
"""

import json
import re
from contextlib import suppress

import msgspec

from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner

MAX_NESTING = 64

_IN_JSON_STRING = re.compile(r'[^"\\]*')
_BETWEEN_JSON_STRINGS = re.compile(r"[ \t\r\n,:0-9+\-.Etruefalsn]*")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile("[^:=,(){}\\[\\]\"'\ud800-\udfff]*")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\n": "", **{same: same for same in "\\'\"/"}}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_object(members: dict[str, str]) -> str:
    """From keys, and values that are JSON already."""
    return "{" + ", ".join(f"{as_json(key)}: {value}" for key, value in members.items()) + "}"


def skip_json(scanner: Scanner) -> Reading[bool]:
    """Read to the end of a JSON object whose opening brace has been read."""
    depth = 1
    while 0 < depth <= MAX_NESTING:
        character = yield from scanner.span(_BETWEEN_JSON_STRINGS)
        if character not in ("{", "[", "]", "}", '"'):
            return False
        scanner.step()
        if character != '"':
            depth += 1 if character in "{[" else -1
        elif (yield from _read_escaped(scanner, '"', _IN_JSON_STRING)) is None:
            return False
    return depth == 0


def valid_json(text: str) -> str | None:
    """`text` itself if it is JSON. If it only lacks the escapes of newlines and tabs in strings, they are added."""
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return text
    with suppress(ValueError, RecursionError):
        mended = as_json(json.loads(text, strict=False))
        msgspec.json.decode(mended, type=msgspec.Raw)
        return mended
    return None


class LiteralReader:
    def __init__(self, scanner: Scanner, quote: str = "") -> None:
        """Nothing is escaped between two of `quote`."""
        self._scanner, self._quote = scanner, quote

    def members(self, closer: str, depth: int = 0) -> Reading[str | None]:
        """The keys and values of an object or of a Python call, up to `closer`, which is left unread."""
        scanner, members = self._scanner, dict[str, str]()
        while (yield from scanner.span(SPACE)) != closer:
            start = scanner.mark()
            if (key := (yield from self._string())) is None:
                yield from scanner.span(_BARE_KEY)
                key = scanner.since(start).strip()
            if not (yield from scanner.marker(":", "=")) or (value := (yield from self.value(depth))) is None:
                return None
            members[key] = value
            if not ((yield from scanner.marker(",")) or (yield from scanner.sees(closer))):
                return None
        return as_object(members)

    def value(self, depth: int = 0) -> Reading[str | None]:
        scanner = self._scanner
        if closer := _CLOSERS.get((yield from scanner.span(SPACE))):
            scanner.step()
            if depth >= MAX_NESTING:
                return None
            value = yield from (self.members if closer == "}" else self._items)(closer, depth + 1)
            return value if value and (yield from scanner.marker(closer)) else None
        start = scanner.mark()
        if (text := (yield from self._string())) is not None:
            return as_json(text)
        yield from scanner.span(_WORD)
        word = scanner.since(start)
        return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower())

    def _items(self, closer: str, depth: int) -> Reading[str | None]:
        scanner, items = self._scanner, []
        while (yield from scanner.span(SPACE)) != closer:
            item = yield from self.value(depth)
            if item is None or not ((yield from scanner.marker(",")) or (yield from scanner.sees(closer))):
                return None
            items.append(item)
        return f"[{', '.join(items)}]"

    def _string(self) -> Reading[str | None]:
        scanner = self._scanner
        if self._quote and (yield from scanner.exactly(self._quote)):
            return (yield from read_raw(scanner, self._quote))
        for quote in ('"""', "'''", '"', "'"):
            if (yield from scanner.exactly(quote)):
                text = yield from _read_escaped(scanner, quote, re.compile(rf"[^{quote[0]}\\]*"))
                return None if text is None else _unescaped(text)
        return None


def read_literal(text: str) -> str | None:
    """All of `text` as one value."""
    scanner, found = Scanner(), list[str | None]()

    def read() -> Reading[None]:
        value = yield from LiteralReader(scanner).value()
        found.append(None if (yield from scanner.span(SPACE)) else value)

    scanner.resume(read(), text, last=True)
    return found[0]


def read_raw(scanner: Scanner, closer: str, *followers: str) -> Reading[str | None]:
    """Text without escapes. With `followers`, only a `closer` that stands before one of them ends it."""
    start, other = scanner.mark(), re.compile(f"[^{re.escape(closer[0])}]*")
    while (yield from scanner.span(other)):
        end = scanner.mark()
        if (yield from scanner.marker(closer)) and (not followers or (yield from scanner.sees(*followers))):
            return scanner.since(start, end)
        scanner.back(end)
        scanner.step()
    return None


def _read_escaped(scanner: Scanner, quote: str, plain: re.Pattern[str]) -> Reading[str | None]:
    start = scanner.mark()
    while character := (yield from scanner.span(plain)):
        end = scanner.mark()
        if (yield from scanner.exactly(quote)):
            return scanner.since(start, end)
        scanner.step()
        if character == "\\" and (yield from scanner.peek()):
            scanner.step()
    return None


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if len(code) == 1:
            return _ESCAPED.get(code, escape[0])
        return chr(point) if not 0xD800 <= (point := int(code[1:], 16)) <= 0xDFFF else escape[0]

    paired = re.sub(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\\\", _joined_pair, text)
    return _ESCAPE.sub(character, paired)


def _joined_pair(escape: re.Match[str]) -> str:
    """JSON writes an emoji as two escapes."""
    return escape[0] if len(escape[0]) == 2 else str(json.loads(f'"{escape[0]}"'))
