"""Prepares a JSON Schema for a remote engine. Keywords that it would silently pass over are refused by name."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tokenway.backends.json_schema import Schema, subschemas
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.errors import unenforceable
from tokenway.backends.remote.pattern_checks import check_llama_server_pattern, check_pattern
from tokenway.backends.remote.schema_checks import MAX_INTEGER, check_schema, integer_bounds

_IGNORED_BY_BOTH = ("multipleOf", "uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LLAMA_FORMATS = {"date", "time", "date-time", "uuid"}
_XGRAMMAR_FORMATS = _LLAMA_FORMATS | {"email", "duration", "ipv4", "ipv6", "hostname", "uri", "uri-reference"}
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}
_RESPELLED = re.compile(r"\[(?:\\.|[^]\\])*+\]?|\\.|\(\?:|[^\0-\x7f](?=[*+?{])")
_FAR_FROM_ZERO = 10**6
_ANY_CHARACTER = Alphabet()


def vllm_schema(source: str, alphabet: Alphabet = _ANY_CHARACTER) -> Any:
    document = _checked(source, _ignored_by_vllm, alphabet)
    for schema in subschemas(document):
        keyed = schema.get("patternProperties")
        for pattern in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(pattern, str):
                check_pattern(pattern, alphabet)
    return document


def llama_server_schema(source: str, alphabet: Alphabet = _ANY_CHARACTER) -> Any:
    document = _checked(source, _ignored_by_llama_server, alphabet)
    for schema in subschemas(document):
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = _RESPELLED.sub(_plainer, pattern)
            check_llama_server_pattern(schema["pattern"], alphabet)
        if "integer" in str(schema.get("type")):  # it would round a bound towards zero, perhaps past the other
            bounds = integer_bounds(schema)
            for keyword in _BOUNDS:
                schema.pop(keyword, None)
            schema |= _closed(bounds)
    return document


def _closed(bounds: dict[str, int]) -> dict[str, int]:
    """llama-server takes exponential time over the digits of a range that starts far from zero and has no end."""
    if bounds.get("minimum", 0) > _FAR_FROM_ZERO:
        return {"maximum": MAX_INTEGER} | bounds
    if bounds.get("maximum", 0) < -_FAR_FROM_ZERO:
        return {"minimum": -MAX_INTEGER} | bounds
    return bounds


def _plainer(match: re.Match[str]) -> str:
    """llama-server's patterns have no shorthand classes, and no groups that do not capture."""
    part = match[0]
    if part.startswith("[^") and r"\s" in part:
        return part  # a space alone would leave too much in
    if part.startswith("["):
        return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), part)
    if part in _CLASSES:
        return f"[{_CLASSES[part]}]"
    if not part[0].isascii():
        return f"({part})"  # a repeat would apply to the character's last byte alone
    return "(" if part == "(?:" else part


def _checked(source: str, ignored: Callable[[Schema], Iterator[str]], alphabet: Alphabet) -> Any:
    document = msgspec.json.decode(source)
    for schema in subschemas(document):
        for keyword in ignored(schema):
            if schema.get(keyword, False) is not False:
                raise unenforceable(f"the JSON Schema keyword {keyword!r} as it is used here")
    check_schema(document, alphabet)
    return document


def _ignored_by_vllm(schema: Schema) -> Iterator[str]:
    yield from _ignored_by_both(schema, _XGRAMMAR_FORMATS)
    several = {keyword for keyword, value in schema.items() if isinstance(value, dict | list) and len(value) > 1}
    if "properties" in schema or "patternProperties" in several:
        yield from ("patternProperties", "propertyNames")
    if "allOf" in several:
        yield "allOf"


def _ignored_by_llama_server(schema: Schema) -> Iterator[str]:
    yield from _ignored_by_both(schema, _LLAMA_FORMATS)
    yield from ("patternProperties", "propertyNames", "minProperties", "maxProperties")
    if "number" in str(schema.get("type", "number")):
        yield from _BOUNDS


def _ignored_by_both(schema: Schema, formats: set[str]) -> Iterator[str]:
    """A keyword may hold any JSON value: nobody validates what only an unused `$ref` points to."""
    yield from _IGNORED_BY_BOTH
    may_be_string = "string" in str(schema.get("type", "string"))
    if "pattern" in schema or (may_be_string and str(schema.get("format")) not in formats):
        yield "format"
    if "pattern" in schema or "format" in schema:
        yield from ("minLength", "maxLength")
