"""Rewriting JSON Schemas."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenway.backends.json_schema import Schema, subschemas

_FORMATS_OF_ANY_STRING = frozenset({"binary", "password", "path", "file-path", "directory-path"})


def modernize(schema: Schema) -> None:
    """Rewrites one schema's keywords from older drafts as draft 2020-12 has them."""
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
    elif str(schema.get("$id")).startswith("#"):  # up to draft 7, that was how an anchor was written
        anchor = schema.pop("$id")[1:]
        schema.update({"$anchor": anchor} if anchor else {})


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


def normalize(document: Schema) -> None:
    """Rewrites what schema generators commonly write, in keywords that a grammar can enforce."""
    for schema in subschemas(document):
        modernize(schema)
        schema.pop("deprecated", None)  # beside a recursive reference, llguidance takes it for a rule
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        format = str(schema.get("format"))
        if format in _FORMATS_OF_ANY_STRING:
            del schema["format"]
        elif re.fullmatch("uuid[1-8]", format) and "pattern" not in schema:
            schema.update(format="uuid", pattern=f"^.{{14}}{format[-1]}.{{4}}[89ab]")
        if isinstance(schema.get("oneOf"), list) and "anyOf" not in schema:
            _rewrite_one_of(schema, document)
        if "propertyNames" in schema:
            _rewrite_property_names(schema, document)


def _resolved(schema: Any, document: Schema) -> Any:
    match schema, document:
        case {"$ref": str(target), **others}, {"$defs": dict(definitions)} if not others:
            return definitions.get(target.removeprefix("#/$defs/"))
    return schema


def _rewrite_one_of(schema: Schema, document: Schema) -> None:
    """Branches with different constants or tags cannot overlap, which llguidance cannot always prove by itself."""
    branches = [_resolved(branch, document) for branch in schema["oneOf"]]
    discriminator = schema.get("discriminator")
    tag = str(discriminator.get("propertyName")) if isinstance(discriminator, dict) else None
    seen: set[str | int] = set()
    for branch in branches:
        values = _constants(branch if tag is None else _property(branch, tag))
        if not values or not seen.isdisjoint(values):
            return
        seen.update(values)
    schema["anyOf"] = schema.pop("oneOf")
    schema.pop("discriminator", None)
    for branch in branches:
        if tag is not None and tag not in branch.setdefault("required", []):  # a tag with a default is optional
            branch["required"].append(tag)


def _property(schema: object, name: str) -> object:
    match schema:
        case {"type": "object", "properties": dict(properties), **rest} if isinstance(rest.get("required", []), list):
            return properties.get(name)
    return None


def _constants(schema: object) -> list[str | int]:
    match schema:
        case {"const": str() | int() as value}:
            return [value]
        case {"enum": list(values)} if all(isinstance(value, str | int) for value in values):
            return values
    return []


def _rewrite_property_names(schema: Schema, document: Schema) -> None:
    names = _resolved(schema["propertyNames"], document)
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
