"""Gives an argument that was written as bare text the type that the tool's schema asks for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from tokenway.backends.json_schema import Schema
from tokenway.gateway.text.formats.literals import as_json, read_literal, valid_json

_MOST_SCHEMAS = 256  # that are looked at for one value, since references may go round
_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_TYPES_OF_KEYWORDS = {
    "properties": "object",
    "additionalProperties": "object",
    "items": "array",
    "prefixItems": "array",
    "pattern": "string",
    "minLength": "string",
    "maxLength": "string",
}


class ValueSchema(Struct, frozen=True):
    """All that a tool's schema says of one value: every schema that may apply to it, by any reference or branch."""

    schemas: list[Schema]
    document: Mapping[str, Any]

    @classmethod
    def of(cls, schemas: Iterable[object], document: Mapping[str, Any]) -> "ValueSchema":
        return cls(list(_reachable(schemas, document)), document)

    @property
    def keys(self) -> set[str]:
        """The properties that it names."""
        return {key for schema in self.schemas for key in _mapping(schema, "properties")}

    @property
    def takes_other_keys(self) -> bool:
        """Whether keys that it does not name are to be expected."""
        return not self.keys or any(
            it.get("additionalProperties") or it.get("patternProperties") for it in self.schemas
        )

    @property
    def types(self) -> set[str]:
        """The JSON types that it allows. It is empty where the schema does not say."""
        return {name for schema in self.schemas for name in _types_in(schema)}

    def of_member(self, key: str) -> "ValueSchema":
        found = [listed[key] for schema in self.schemas if key in (listed := _mapping(schema, "properties"))]
        if not found:  # a client's pattern is not run, so the key may match any of them
            for schema in self.schemas:
                found += _mapping(schema, "patternProperties").values()
                found += schema.get("additionalProperties"), schema.get("unevaluatedProperties")
        return ValueSchema.of(found, self.document)

    def of_item(self, position: int) -> "ValueSchema":
        found = []
        for schema in self.schemas:
            items = schema.get("items")
            listed = schema.get("prefixItems", items)
            found.append(listed[position] if isinstance(listed, list) and position < len(listed) else items)
        return ValueSchema.of(found, self.document)

    def typed(self, text: str, types: set[str] | None = None) -> str:
        """Gives the text as JSON. It stays a string unless it is a value of another type that is allowed."""
        types = self.types if types is None else types
        if types == {"string"} or ("string" in types and text in self._words()):
            return as_json(text)
        value = valid_json(text.strip()) or read_literal(text)
        if value is None or _kind(value) == "string":
            return as_json(text)
        if _kind(value) == "null" and text.strip() not in ("null", "None") and types != {"null"}:
            is_word = "string" in types or not types  # such as "none"
            return as_json(text) if is_word else value
        is_allowed = _kind(value) in types or (_kind(value) == "integer" and "number" in types)
        return value if is_allowed or "string" not in types else as_json(text)

    def _words(self) -> list[object]:
        return [word for schema in self.schemas for word in _listed_values(schema)]


def alternatives(schema: object, document: Mapping[str, Any]) -> Iterator[Schema]:
    """The schemas at the ends of `schema`'s references and unions."""
    for each in _reachable([schema], document):
        if "$ref" not in each and ("type" in each or each.keys().isdisjoint(_UNIONS)):
            yield each


def resolve(reference: str, document: Mapping[str, Any]) -> object:
    """Follows a `$ref` within its document. Gives None if it leads nowhere."""
    node: Any = document
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(position): item for position, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _reachable(schemas: Iterable[object], document: Mapping[str, Any]) -> Iterator[Schema]:
    """These schemas, and all that they refer to or have as branches."""
    waiting = list(schemas)
    for _ in range(_MOST_SCHEMAS):
        if not waiting:
            return
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        if isinstance(schema.get("$ref"), str):
            waiting.append(resolve(schema["$ref"], document))
        for keyword in _UNIONS:
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword][:_MOST_SCHEMAS]
        waiting += (schema[keyword] for keyword in ("then", "else") if keyword in schema)
        waiting += _mapping(schema, "dependentSchemas").values()


def _types_in(schema: Schema) -> set[str]:
    stated = schema.get("type")
    if stated is not None:
        types = {str(name).lower() for name in (stated if isinstance(stated, list) else [stated])}
    elif values := _listed_values(schema):
        types = {_kind(as_json(value)) for value in values}
    else:
        types = {name for keyword, name in _TYPES_OF_KEYWORDS.items() if keyword in schema}
    return types | {"null"} if types and schema.get("nullable") is True else types


def _listed_values(schema: Schema) -> list[object]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _mapping(schema: Schema, keyword: str) -> Mapping[str, object]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _kind(value: str) -> str:
    """The type of a JSON value."""
    return _KINDS.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")
