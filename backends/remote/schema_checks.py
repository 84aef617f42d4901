"""Refuses the JSON Schemas on which a remote engine's grammar compiler crashes, hangs or leaves no token to choose."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from math import ceil, floor, inf
from typing import Any

import msgspec

from tokenway.backends.interface import RequestError
from tokenway.backends.json_schema import Schema, pointed_to, subschemas
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.errors import unenforceable

# The compilers recurse once for each of these, and overflow their stack.
MAX_TARGETS = 2_048  # of `$ref`
MAX_OPTIONAL_PROPERTIES = 512  # in one object
MAX_NAME_LENGTH = 1_024
# Larger numbers wrap around in the compilers' integers.
_MAX_COUNT = 2**31 - 1
MAX_INTEGER = 2**63 - 2  # llama-server takes the next one to mean no bound
_COUNTS = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties"))
_BRANCHES = ("allOf", "anyOf", "oneOf")


def check_schema(document: Any, alphabet: Alphabet) -> None:
    schemas = list(subschemas(document))
    for schema in schemas:
        _check_counts(schema)
        _check_properties(schema)
        if schema.get("type") in ("integer", ["integer"]):
            integer_bounds(schema)
        if empty := next((keyword for keyword in ("enum", "type", *_BRANCHES) if schema.get(keyword) == []), None):
            raise _refusal(f"an empty {empty!r}")
        literals = [schema.get("const"), schema.get("enum"), schema.get("required"), list(_properties(schema))]
        alphabet.require(msgspec.json.encode(literals).decode())
    _check_references(document, schemas)


def integer_bounds(schema: Schema) -> dict[str, int]:
    """The schema's bounds as a whole `minimum` and `maximum`, where it has them."""
    lows, highs = [-inf], [inf]
    for keyword, ends, rounded, step in (
        ("minimum", lows, ceil, 0),
        ("exclusiveMinimum", lows, floor, 1),
        ("maximum", highs, floor, 0),
        ("exclusiveMaximum", highs, ceil, -1),
    ):
        if keyword in schema:
            if type(schema[keyword]) not in (int, float) or not -(2**63) <= schema[keyword] < 2**63:
                raise _refusal(f"a {keyword!r} that is not a 64-bit number")
            ends.append(rounded(schema[keyword]) + step)
    if max(*lows, -MAX_INTEGER) > min(*highs, MAX_INTEGER):
        raise _refusal("no integer between its 'minimum' and 'maximum'")
    bounds = {"minimum": max(lows), "maximum": min(highs)}
    return {
        keyword: int(max(-MAX_INTEGER, min(end, MAX_INTEGER))) for keyword, end in bounds.items() if abs(end) != inf
    }


def _check_counts(schema: Schema) -> None:
    for low, high in _COUNTS:
        least, most = schema.get(low, 0), schema.get(high, _MAX_COUNT)
        if not (isinstance(least, int | float) and isinstance(most, int | float) and 0 <= least <= most <= _MAX_COUNT):
            raise _refusal(f"a {low!r} and {high!r} that are not in order between 0 and {_MAX_COUNT:,}")


def _check_properties(schema: Schema) -> None:
    names, required = _properties(schema), schema.get("required")
    if len(names.keys() - map(str, required if isinstance(required, list) else ())) > MAX_OPTIONAL_PROPERTIES:
        raise _refusal(f"more than {MAX_OPTIONAL_PROPERTIES} optional properties in one object")
    if max(map(len, names), default=0) > MAX_NAME_LENGTH:
        raise _refusal(f"a property whose name is longer than {MAX_NAME_LENGTH:,} characters")


def _check_references(document: Any, schemas: list[Schema]) -> None:
    if len({str(schema["$ref"]) for schema in schemas if "$ref" in schema}) > MAX_TARGETS:
        raise _refusal(f"more than {MAX_TARGETS:,} '$ref' targets")
    try:
        TopologicalSorter({id(schema): map(id, _same_value(schema, document)) for schema in schemas}).prepare()
    except CycleError:
        raise _refusal("a '$ref' that leads back to itself with no object or array in between") from None


def _same_value(schema: Schema, document: Any) -> Iterator[object]:
    """The schemas that describe the very value that `schema` does, and not a part of it."""
    if isinstance(pointer := schema.get("$ref"), str):
        yield from pointed_to(pointer, document)
    for keyword in _BRANCHES:
        if isinstance(branches := schema.get(keyword), list):
            yield from branches


def _properties(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _refusal(cause: str) -> RequestError:
    return unenforceable(f"a JSON Schema with {cause}")
