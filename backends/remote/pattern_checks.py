"""Refuses the regular expressions on which a remote engine's grammar compiler crashes or hangs."""

import re
import sys
from string import printable

from tokenway.backends.interface import RequestError
from tokenway.backends.patterns import ESCAPE, MAX_SHORTEST_MATCH, measure, pieces
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.errors import unenforceable

MAX_DEPTH = 32  # both compilers recurse into a group, and overflow their stack
# All of llama-server's slots wait while it tries each way through a pattern against every token.
MAX_LLAMA_SERVER_LENGTH = 4_096
MAX_LLAMA_SERVER_OPTIONAL_PARTS = 64
_MEMBER = re.compile(rf"({ESCAPE}|.)(?:-({ESCAPE}|.))?", re.DOTALL)
_CODE_POINT = re.compile(r"\\[xuU]\{?([0-9a-fA-F]+)\}?")
_CONTROLS = {r"\0": "\0", r"\t": "\t", r"\n": "\n", r"\v": "\v", r"\f": "\f", r"\r": "\r"}
_SAMPLES = printable + "é世🦙"  # some character of each length in UTF-8


def check_pattern(pattern: str, alphabet: Alphabet) -> None:
    shape = measure(pattern)
    if shape.is_malformed:
        raise _refusal("has a misplaced bracket or repeat")
    if shape.depth > MAX_DEPTH:
        raise _refusal(f"nests more than {MAX_DEPTH} groups")
    if shape.shortest > MAX_SHORTEST_MATCH:
        raise _refusal(f"matches nothing shorter than {MAX_SHORTEST_MATCH:,} characters")
    if shape.repeats_empty:
        raise _refusal("repeats a part that may be empty, as (a?)+ does")
    for kind, text in {(piece.lastgroup, piece[0]) for piece in pieces(pattern)}:
        if kind == "character":
            alphabet.require(_character(text) or "")
        elif kind == "set" and not _is_writable(text[1:-1], alphabet):
            raise _refusal("has a character class that no token matches")


def check_llama_server_pattern(pattern: str, alphabet: Alphabet) -> None:
    if len(pattern) > MAX_LLAMA_SERVER_LENGTH:
        raise _refusal(f"is longer than {MAX_LLAMA_SERVER_LENGTH:,} characters")
    check_pattern(pattern, alphabet)
    if measure(pattern).optional_parts > MAX_LLAMA_SERVER_OPTIONAL_PARTS:
        raise _refusal(f"has more than {MAX_LLAMA_SERVER_OPTIONAL_PARTS} optional parts")
    for piece in pieces(pattern):
        if piece[0] in ("]", "{", "}"):  # its parser never gets past one
            raise _refusal(f"has a {piece[0]} without a backslash")
        if piece.lastgroup == "open" and piece[0] != "(":
            raise _refusal("has a look-around, a flag or a named group")


def _is_writable(members: str, alphabet: Alphabet) -> bool:
    """Whether the model can write some character of the class `[members]`."""
    is_negated = members.startswith("^")
    ranges = []
    for first, last in set(_MEMBER.findall(members.removeprefix("^"))):
        low, high = _character(first), _character(last or first)
        if low is not None and high is not None:
            if low > high:
                return False
            ranges.append((low, high))
        elif not is_negated:
            return True  # a shorthand such as \d
    if is_negated:
        return any(sample in alphabet and not any(low <= sample <= high for low, high in ranges) for sample in _SAMPLES)
    return any(low <= sample <= high and sample in alphabet for low, high in ranges for sample in low + high + _SAMPLES)


def _character(text: str) -> str | None:
    """The one character that `text` stands for. None for a shorthand."""
    if code := _CODE_POINT.fullmatch(text):
        return chr(point) if (point := int(code[1], 16)) <= sys.maxunicode else "\0"
    if len(text) == 1 or not text[1].isalnum():
        return text[-1]
    return _CONTROLS.get(text)


def _refusal(cause: str) -> RequestError:
    return unenforceable(f"a pattern that {cause}")
