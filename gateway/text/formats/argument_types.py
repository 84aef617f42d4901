"""Gives an argument that was written as bare text the type that the tool's schema asks for."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenway.backends.json_schema import Schema
from tokenway.gateway.text.formats.literals import as_json, read_literal, valid_json

_MOST_ALTERNATIVES = 256
_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


def alternatives(schema: object, document: Mapping[str, Any]) -> Iterator[Schema]:
    """The schemas at the ends of `schema`'s references and unions."""
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):  # references may go round
        match waiting.pop() if waiting else None:
            case {"$ref": str(target)}:
                node: Any = document
                for key in target.split("/")[1:]:
                    node = node.get(key) if isinstance(node, Mapping) else None
                waiting.append(node)
            case dict(end) if "type" in end:
                yield end
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
                waiting += branches
            case dict(end):
                yield end
        if not waiting:
            return


def types_of(schema: object, document: Mapping[str, Any]) -> set[str]:
    """Empty where the schema does not say."""
    types: set[str] = set()
    for each in alternatives(schema, document):
        match each:
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"type": name}:
                types.add(str(name))
            case {"enum": list(values)}:
                types.update(_kind(as_json(value)) for value in values)
            case {"const": value}:
                types.add(_kind(as_json(value)))
    return {"number" if name == "integer" else name.lower() for name in types}


def typed(text: str, types: set[str]) -> str:
    """As JSON. Text that is not of another type that the schema allows stays a string."""
    value = None if types == {"string"} else valid_json(text.strip()) or read_literal(text)
    if value is None or (("string" in types or _kind(value) == "string") and _kind(value) not in types - {"string"}):
        return as_json(text)
    return value


def _kind(value: str) -> str:
    return _KINDS.get(value[0], "number")
