"""Both engines pass over some JSON Schema keywords without a word. Those are refused by name instead."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tokenway.backends.json_schema import Schema, subschemas
from tokenway.backends.remote.errors import unenforceable

_IGNORED_BY_BOTH = ("multipleOf", "uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LLAMA_FORMATS = {"date", "time", "date-time", "uuid"}
_XGRAMMAR_FORMATS = _LLAMA_FORMATS | {"email", "duration", "ipv4", "ipv6", "hostname", "uri", "uri-reference"}
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}


def vllm_schema(source: str) -> Any:
    return _checked(source, _ignored_by_vllm)


def llama_server_schema(source: str) -> Any:
    document = _checked(source, _ignored_by_llama_server)
    for schema in subschemas(document):
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = re.sub(r"\[(?:\\.|[^]\\])*\]|\\.|\(\?:", _plainer, pattern)
    return document


def _plainer(match: re.Match[str]) -> str:
    """llama-server's patterns have no shorthand classes, and no groups that do not capture."""
    part = match[0]
    if part.startswith("[^") and r"\s" in part:
        return part  # a space alone would leave too much in
    if part.startswith("["):
        return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), part)
    if part in _CLASSES:
        return f"[{_CLASSES[part]}]"
    return "(" if part == "(?:" else part


def _checked(source: str, ignored: Callable[[Schema], Iterator[str]]) -> Any:
    document = msgspec.json.decode(source)
    for schema in subschemas(document):
        for keyword in ignored(schema):
            if schema.get(keyword, False) is not False:
                raise unenforceable(f"the JSON Schema keyword {keyword!r} as it is used here")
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
