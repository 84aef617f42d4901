"""Walking and rewriting JSON Schemas."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

Schema = dict[str, Any]

_DATA = frozenset({"const", "enum", "default", "examples", "example"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_FORMATS_OF_ANY_STRING = frozenset({"binary", "password", "path", "file-path", "directory-path"})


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


def modernize(schema: Schema) -> None:
    """Respell one schema's keywords from older drafts as draft 2020-12 has them."""
    schema.pop("$schema", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    schema.pop("additionalItems", None)
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if str(schema.get("$id")).startswith("#/"):  # generators wrote these as labels
        del schema["$id"]


def as_definition(schema: Mapping[str, Any], name: str) -> Schema:
    """A copy of `schema` whose references hold when it stands at `#/$defs/NAME` in another document."""
    moved: Schema = msgspec.json.decode(msgspec.json.encode(schema))
    moved.pop("$id", None)
    for node in subschemas(moved):
        modernize(node)
        if isinstance(anchor := node.get("$anchor"), str):
            node["$anchor"] = f"{name}.{anchor}"
        if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
            is_pointer = target == "#" or target.startswith("#/")
            node["$ref"] = f"#/$defs/{name}{target[1:]}" if is_pointer else f"#{name}.{target[1:]}"
    return moved


def respell(document: Schema) -> None:
    """Say what schema generators commonly write in keywords that a grammar can enforce. Never allows more."""
    for schema in subschemas(document):
        modernize(schema)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        format = str(schema.get("format"))
        if format in _FORMATS_OF_ANY_STRING:
            del schema["format"]
        elif re.fullmatch("uuid[1-8]", format) and "pattern" not in schema:
            schema.update(format="uuid", pattern=f"^.{{14}}{format[-1]}.{{4}}[89ab]")
        # Where the tag has a default it is optional, and the branches of a tagged union then overlap.
        match schema:
            case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in schema:
                schema["required"] = [tag]
        if "propertyNames" in schema:
            _respell_property_names(schema, document)


def _respell_property_names(schema: Schema, document: Schema) -> None:
    names = schema["propertyNames"]
    match names, document:
        case {"$ref": str(target), **others}, {"$defs": dict(definitions)} if not others:
            names = definitions.get(target.removeprefix("#/$defs/"))
    if not isinstance(names, dict):
        return
    rules = {key: value for key, value in names.items() if key not in ("title", "description")}
    if rules.get("type") == "string":
        del rules["type"]
    if rules:
        if len(rules) > 1 or "properties" in schema or "patternProperties" in schema:
            return
        match rules:
            case {"pattern": str(pattern)}:
                pass
            case {"enum": [*keys]} if keys and all(isinstance(key, str) for key in keys):
                pattern = "^(?:" + "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", key) for key in keys) + ")$"
            case _:
                return
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False
    del schema["propertyNames"]
