"""Matching finished text with llguidance and jsonschema-rs. Backtracking is bounded, and nothing is fetched."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import cache, cached_property
from typing import Any, NoReturn

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from tokenway.backends.interface import ConstraintKind
from tokenway.backends.json_schema import Schema, subschemas
from tokenway.gateway.text.constraints.json_schemas import modernize

_BYTES_AT_ONCE = 1024  # llguidance holds the GIL while it reads
_NAME_PATTERNS = jsonschema_rs.RegexOptions(size_limit=512 * 1024, syntax="engine")
_LOOK_AROUND = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000, size_limit=512 * 1024)
_PLAINER_WORDS = {
    "panic:": "it is too complex",
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "the branches of oneOf may overlap; use anyOf, or give each a required const property",
}


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class GrammarError(ValueError):
    """llguidance cannot compile a constraint."""


class Grammar:
    """A constraint compiled as an engine compiles it, over bytes. Raises GrammarError if that cannot be done."""

    def __init__(self, kind: ConstraintKind, source: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        try:
            self._start = LLMatcher(_byte_tokenizer(), grammar_from(kind, source), log_level=0, limits=limits)
            self._start.compute_bitmask()  # some faults only show at the first token
            problem = self._start.get_error() or "; ".join(self._start.get_grammar_warnings())
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # pyo3 does not export it
                raise
            problem = "it is malformed"
        if problem:
            problem = next((words for start, words in _PLAINER_WORDS.items() if start in problem), problem)
            if "regex parse error" in problem:  # the cause comes after two copies of the pattern
                problem = "in a regular expression: " + problem.rpartition("\nerror: ")[2].partition("\n")[0]
            raise GrammarError(f"cannot be enforced: {' '.join(problem.split())[:400]}")

    def accepts(self, text: str) -> bool:
        matcher, data = self._start.deep_copy(), text.encode()
        for start in range(0, len(data), _BYTES_AT_ONCE):
            piece = list(data[start : start + _BYTES_AT_ONCE])
            if matcher.try_consume_tokens(piece) < len(piece):
                return False
        return matcher.is_accepting()


def string_validator(schema: Schema) -> Callable[[str], bool]:
    return jsonschema_rs.validator_for(schema, validate_formats=True, pattern_options=_LOOK_AROUND).is_valid


class _StringKeyword:
    """`pattern` and `format` mean what they mean to the grammar, which also compiles them without the GIL."""

    def __init__(self, _parent: Schema, value: object, path: list[str | int]) -> None:
        self._schema = {"type": "string", str(path[-1]): value}

    def validate(self, instance: object) -> None:
        if isinstance(instance, str) and not self._accepts(instance):
            raise ValueError("does not match")

    @cached_property
    def _accepts(self) -> Callable[[str], bool]:
        try:
            grammar = Grammar("json_schema", json.dumps(self._schema))
        except ValueError:  # look-around, say. A format that nobody knows is only a remark
            return string_validator(self._schema)
        return lambda text: grammar.accepts(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"))


class SchemaValidator:
    """Takes over `schema`, and raises ValueError if it is not a valid one."""

    def __init__(self, schema: Schema) -> None:
        for node in subschemas(schema):
            modernize(node)
            if isinstance(patterns := node.get("patternProperties"), dict):
                node["patternProperties"] = {regex_to_lark(name, "dw"): rule for name, rule in patterns.items()}
        keywords: dict[str, Any] = {"pattern": _StringKeyword, "format": _StringKeyword}
        try:
            self._validator = jsonschema_rs.validator_for(
                schema, offline=True, pattern_options=_NAME_PATTERNS, keywords=keywords
            )
        except jsonschema_rs.ValidationError as error:
            place = "/".join(map(str, error.instance_path))
            raise ValueError(f"the schema is not valid at #/{place[:200]}: {error.message[:200]}") from None

    def fault(self, text: str) -> str | None:
        """Where `text` first breaks the schema, and which keyword."""
        try:
            # A grammar writes numbers of any length, and a float would round them across a bound.
            value = json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=_not_json)
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
            return f"{place.lstrip('.')[:200] or 'it'} breaks `{''.join(map(str, error.schema_path[-1:]))}`"
        except (ValueError, ArithmeticError, RecursionError):
            return "it is not JSON"
        return None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
