"""Matching finished text with llguidance and jsonschema-rs, neither of which backtracks or fetches anything."""

import json
from decimal import Decimal
from functools import cache
from typing import Any, NoReturn

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from tokenway.backends.interface import ConstraintKind
from tokenway.backends.json_schema import Schema, subschemas
from tokenway.gateway.text.constraints.json_schemas import modernize

_BYTES_AT_ONCE = 1024  # llguidance holds the GIL while it reads
_NAME_PATTERNS = jsonschema_rs.RegexOptions(size_limit=512 * 1024, syntax="engine")
_PLAINER_WORDS = {
    "panic:": "it is too complex",
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "the branches of oneOf may overlap; use anyOf, or give each a required const property",
}


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class Grammar:
    """A constraint compiled as an engine compiles it, over bytes. Raises ValueError if that cannot be done."""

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
            raise ValueError(f"cannot be enforced: {' '.join(problem.split())[:400]}")

    def accepts(self, text: str) -> bool:
        matcher, data = self._start.deep_copy(), text.encode()
        for start in range(0, len(data), _BYTES_AT_ONCE):
            piece = list(data[start : start + _BYTES_AT_ONCE])
            if matcher.try_consume_tokens(piece) < len(piece):
                return False
        return matcher.is_accepting()


class _StringKeyword:
    """`pattern` and `format` mean what they mean to the grammar, which also compiles them without the GIL."""

    def __init__(self, _parent: Schema, value: object, path: list[str | int]) -> None:
        self._source = json.dumps({"type": "string", str(path[-1]): value})
        self._grammar: Grammar | None = None

    def validate(self, instance: object) -> None:
        if isinstance(instance, str):
            self._grammar = self._grammar or Grammar("json_schema", self._source)
            if not self._grammar.accepts(json.dumps(instance, ensure_ascii=False).replace("\x7f", "\\u007f")):
                raise ValueError("does not match")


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

    def accepts(self, text: str) -> bool:
        try:
            # A grammar writes numbers of any length, and a float would round them across a bound.
            value = json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=_not_json)
            return self._validator.is_valid(value)
        except (ValueError, ArithmeticError, RecursionError):
            return False


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
