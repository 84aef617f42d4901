"""Refuses the JSON Schemas that would crash or hang an engine, and that no keyword could be taken out of to mend."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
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
_BRANCHES = ("allOf", "anyOf", "oneOf")


def check_schema(document: Any, alphabet: Alphabet) -> None:
    schemas = list(subschemas(document))
    for schema in schemas:
        _check_properties(schema)
        for keyword in ("enum", "type", "anyOf", "oneOf"):
            if schema.get(keyword) == []:
                raise _refusal(f"an empty {keyword!r}")
        literals = [schema.get("const"), schema.get("enum"), schema.get("required"), list(_properties(schema))]
        alphabet.require(msgspec.json.encode(literals).decode())
    _check_references(document, schemas)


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


def _refusal(fault: str) -> RequestError:
    return unenforceable(f"a JSON Schema with {fault}")
