"""Walks a JSON Schema, for whoever has to know what is in a constraint."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_Place = tuple[Any, tuple[Schema, ...]]  # a value, and the resources around it: the document and those with an `$id`

# No engine's grammar enforces these: each needs a look at the whole value.
BEYOND_GRAMMARS = frozenset(
    {
        *("not", "if", "then", "else"),
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
        *("propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    }
)

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_SCHEMAS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema", "contains", "propertyNames"}
_SCHEMAS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems"}
_SCHEMAS |= {"additionalProperties", "unevaluatedProperties"}


def subschemas(document: object) -> Iterator[Schema]:
    """`document` and every schema in it, once each. The caller may edit one before its children are visited.

    What stands under any other keyword is data, unless a `$ref` points to it.
    """
    seen: dict[int, Schema] = {}  # holds each schema, so that its id is not used again
    waiting: list[_Place] = [(document, ())]
    while waiting:
        node, resources = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        resources = _enter(node, resources)
        if isinstance(target := node.get("$ref"), str) and target.startswith("#/"):
            waiting += _targets(target, resources)  # before the caller can rewrite it
        yield node
        for keyword, value in node.items():
            if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                waiting += ((child, resources) for child in value.values())
            elif keyword in _SCHEMAS:
                waiting += ((child, resources) for child in (value if isinstance(value, list) else [value]))


def pointed_to(pointer: str, document: Schema) -> list[object]:
    """What a `$ref` points to when it is followed from the top of `document`: one value, or none."""
    return [node for node, _ in _targets(pointer, (document,))] if pointer == "#" or pointer.startswith("#/") else []


def _enter(node: Any, resources: tuple[Schema, ...]) -> tuple[Schema, ...]:
    is_resource = isinstance(node, dict) and (not resources or isinstance(node.get("$id", node.get("id")), str))
    return (*resources, node) if is_resource else resources


def _targets(pointer: str, resources: tuple[Schema, ...]) -> Iterator[_Place]:
    """Engines differ in whether a pointer starts from the nearest `$id`, so it is followed from every resource."""
    keys = [key.replace("~1", "/").replace("~0", "~") for key in unquote(pointer).split("/")[1:]]
    for depth, resource in enumerate(resources):
        node: Any = resource
        around = resources[:depth]
        with suppress(LookupError, TypeError, ValueError):  # it leads nowhere from this one
            for key in keys:
                node, around = node[int(key) if isinstance(node, list) else key], _enter(node, around)
            yield node, around
