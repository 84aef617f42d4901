"""Rewrites a JSON Schema's pattern in the little syntax that llama-server knows, and finds what cannot be."""

import re

from tokenway.backends.patterns import ESCAPE, measure, pieces
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.pattern_checks import escapes_in, json_string_fault, pattern_fault, repeat_counts

# All of the server's slots wait while it tries each way through a pattern against every token.
MAX_LENGTH = 4_096
MAX_OPTIONAL_PARTS = 64
# It ignores a grammar in which a repeat takes 2,000 rules. What stands beside the repeat may take a few of them.
MAX_REPEATS = 1_990

_SHORTHANDS = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}
_OPERATORS = "^$.[]()|{}*+?"
_CODE_POINT = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")


def rewrite_pattern(pattern: str) -> str:
    """A pattern that matches nothing more, without the shorthands, groups and escapes that the server lacks."""
    parts = list(pieces(pattern))
    kinds = [None, *(part.lastgroup for part in parts), None]
    rewritten = []
    for part, before, after in zip(parts, kinds, kinds[2:], strict=False):
        text = _rewrite_piece(part)
        is_repeated_character = part.lastgroup == "character" and after == "repeat"
        if is_repeated_character and _is_repeated_wrongly(text, follows_character=before == "character"):
            text = f"({text})"
        rewritten.append(text)
    return "".join(rewritten)


def _rewrite_piece(piece: re.Match[str]) -> str:
    text = piece[0]
    match piece.lastgroup:
        case "open" if text == "(?:":
            return "("
        case "repeat":  # it would read the mark of a lazy repeat as another repeat
            return text[0] + text[1:].removesuffix("?")
        case "set":
            return _rewrite_class(text)
        case "character" if text in _SHORTHANDS:
            return f"[{_SHORTHANDS[text]}]"
        case "character" if _is_escaped_sign(text) and text[1] not in _OPERATORS + "\\":
            return text[1]
    return text


def _rewrite_class(members: str) -> str:
    if members.startswith("[^") and r"\s" in escapes_in(members):
        return members  # a space alone would leave too much in
    return re.sub(ESCAPE, _rewrite_member, members)


def _rewrite_member(escape: re.Match[str]) -> str:
    text = escape[0]
    if _is_escaped_sign(text) and text[1] not in '[]"\\':
        return f"\\x{ord(text[1]):02x}"
    return _SHORTHANDS.get(text, text)


def _is_escaped_sign(text: str) -> bool:
    return len(text) == 2 and text.isascii() and not text[1].isalnum()


def _is_repeated_wrongly(character: str, follows_character: bool) -> bool:
    """Whether the server would apply a repeat after `character` to something else."""
    if not character.isascii() or _CODE_POINT.fullmatch(character):
        return True  # to its last byte or digit alone
    return character.startswith("\\") and follows_character  # to the characters before it too


def fault_of_pattern(original: str, alphabet: Alphabet) -> str | None:
    """Why the server cannot enforce the pattern even when it is rewritten, if it cannot."""
    pattern = rewrite_pattern(original)
    if len(pattern) > MAX_LENGTH:
        return f"a pattern that is longer than {MAX_LENGTH:,} characters"
    return (
        pattern_fault(pattern, alphabet)
        or json_string_fault(pattern)
        or _too_many_ways(pattern)
        or _unknown_syntax(pattern)
        or _misplaced_anchors(pattern)
    )


def _too_many_ways(pattern: str) -> str | None:
    if measure(pattern).optional_parts > MAX_OPTIONAL_PARTS:
        return f"a pattern that has more than {MAX_OPTIONAL_PARTS} optional parts"
    if sum(repeat_counts(pattern)) > MAX_REPEATS:
        return f"a pattern that counts to more than {MAX_REPEATS:,} in its repeats"
    return None


def _unknown_syntax(pattern: str) -> str | None:
    for piece in pieces(pattern):
        if piece[0] in ("]", "{", "}"):  # its parser never gets past one
            return f"a pattern that has a {piece[0]} without a backslash"
        if piece.lastgroup == "open" and piece[0] != "(":
            return "a pattern that has a look-around, a flag or a named group"
        known = 'trn\\"[]' if piece.lastgroup == "set" else _OPERATORS
        for escape in escapes_in(piece[0]):
            if escape[1] not in known and not _CODE_POINT.fullmatch(escape):
                return f"a pattern that has the escape {escape[:2]}"
    return None


def _misplaced_anchors(pattern: str) -> str | None:
    """Finds fault unless there is one anchor at each end. The server takes any other for a plain character."""
    anchors = [(piece.start(), piece[0]) for piece in pieces(pattern) if piece.lastgroup == "anchor"]
    if anchors != [(0, "^"), (len(pattern) - 1, "$")]:
        return "a pattern that does not have ^ at its start and $ at its end, and nowhere else"
    return None
