"""Takes out of a schema what a grammar cannot hold. All that fitted before still fits."""

import json
import re
from collections.abc import Collection
from functools import lru_cache

from tokenway.backends.json_schema import Schema, subschemas

NO_GRAMMAR_HOLDS = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems", "unevaluatedProperties"),
)
SOME_GRAMMARS_HOLD = (
    *("oneOf", "pattern", "format", "patternProperties", "minLength", "maxLength", "minProperties", "maxProperties"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "allOf"),
)
_REGEX_PARTS = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def relax(document: Schema, keywords: Collection[str]) -> set[str]:
    """Returns those of `keywords` that were there."""
    dropped = set()
    for schema in subschemas(document):
        for keyword in schema.keys() & set(keywords):
            value = schema.pop(keyword)
            dropped.add(keyword)
            if keyword == "oneOf":
                schema.setdefault("anyOf", value)
            elif keyword == "patternProperties":  # it would bar the names that the patterns let in
                schema.pop("additionalProperties", None)
    return dropped


def relax_strings(document: Schema) -> set[str]:
    """Drop the formats that llguidance does not know, and the look-around of patterns."""
    relaxed = set()
    for schema in subschemas(document):
        for keyword in ("pattern", "format"):
            if isinstance(value := schema.get(keyword), str) and not _compiles(keyword, value):
                relaxed.add(keyword)
                del schema[keyword]
                if (
                    keyword == "pattern"
                    and (rest := _without_look_around(value)).strip("^$")
                    and _compiles(keyword, rest)
                ):
                    schema[keyword] = rest
    return relaxed


@lru_cache(maxsize=256)
def _compiles(keyword: str, value: str) -> bool:
    from tokenway.gateway.text.constraints.grammars import Grammar

    try:
        Grammar("json_schema", json.dumps({"type": "string", keyword: value}))
    except ValueError:
        return False
    return True


def _without_look_around(pattern: str) -> str:
    kept, depth = [], 0
    for part in _REGEX_PARTS.findall(pattern):
        if part.startswith("(?") or (depth and part == "("):
            depth += 1
        elif depth:
            depth -= part == ")"
        else:
            kept.append(part)
    return "".join(kept)
