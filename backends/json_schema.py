"""Walks a JSON Schema, for whoever has to know what is in a constraint."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_DATA = frozenset({"const", "enum", "default", "examples", "example"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})


def subschemas(schema: object) -> Iterator[Schema]:
    """`schema` and every schema in it, each of which the caller may edit before its children are visited.

    A `$ref` may point under any keyword, so only those that are known to hold data are passed over.
    """
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif keyword not in _DATA:
                    waiting.append(value)
