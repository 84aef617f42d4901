"""Takes out of a schema what a grammar cannot enforce. All that fitted before still fits."""

import json
from collections.abc import Callable, Collection
from functools import lru_cache

from tokenway.backends.json_schema import Schema, subschemas
from tokenway.backends.patterns import pieces

Unenforced = Callable[[Schema], Collection[str]]  # names the keywords to take out of one subschema
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def everywhere(keywords: Collection[str]) -> Unenforced:
    return lambda _: keywords


def relax(document: Schema, unenforced: Unenforced) -> set[str]:
    """Takes keywords out of each subschema until `unenforced` names none that is there. Returns those taken out."""
    dropped = set()
    for schema in subschemas(document):
        while present := schema.keys() & set(unenforced(schema)):
            dropped |= present
            for keyword in present:
                _drop(schema, keyword)
    return dropped


def relax_strings(document: Schema) -> set[str]:
    """Takes out the formats and patterns that llguidance cannot compile, and returns which of the two there were.

    A pattern loses only its look-around, if the rest compiles.
    """
    relaxed = set()
    for schema in subschemas(document):
        for keyword in ("pattern", "format"):
            value = schema.get(keyword)
            if not isinstance(value, str) or _compiles(keyword, value):
                continue
            relaxed.add(keyword)
            del schema[keyword]
            rest = _without_look_around(value) if keyword == "pattern" else ""
            if rest.strip("^$") and _compiles(keyword, rest):
                schema[keyword] = rest
    return relaxed


def _drop(schema: Schema, keyword: str) -> None:
    value = schema.pop(keyword, None)
    if keyword == "oneOf":
        schema.setdefault("anyOf", value)
    elif keyword == "patternProperties":  # alone, this would bar the names that the patterns let in
        schema.pop("additionalProperties", None)


@lru_cache(maxsize=256)
def _compiles(keyword: str, value: str) -> bool:
    from tokenway.gateway.text.constraints.grammars import Grammar

    try:
        Grammar("json_schema", json.dumps({"type": "string", keyword: value}))
    except ValueError:
        return False
    return True


def _without_look_around(pattern: str) -> str:
    kept = []
    depth = 0  # of groups, counted from the outermost look-around
    for piece in pieces(pattern):
        if piece[0] in _LOOK_AROUNDS or (depth and piece.lastgroup == "open"):
            depth += 1
        elif not depth:
            kept.append(piece[0])
        elif piece.lastgroup == "close":
            depth -= 1
    return "".join(kept)
