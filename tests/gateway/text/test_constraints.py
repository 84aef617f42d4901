import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from
from openai.lib._pydantic import to_strict_json_schema

from tests.support.constraints import conforms, prepare_constraint
from tokenway.backends import Constraint
from tokenway.gateway.errors import ApiError
from tokenway.gateway.http_errors import as_http
from tokenway.gateway.text.constraints import checks as constraints
from tokenway.gateway.text.constraints.checks import check_constraint

BYTES = LLTokenizer("byte")
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def schema(value):
    return Constraint("json_schema", json.dumps(value))


def string(**keywords):
    return schema({"type": "string", **keywords})


def chain(length, link=lambda reference: reference):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}})


def sample(constraint, seed):
    """A random walk through the grammar that leans towards ending, or None if it does not."""
    matcher = LLMatcher(BYTES, grammar_from(constraint.kind, constraint.source), log_level=0)
    draw, written = random.Random(seed), bytearray()
    while len(written) < 1500:
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if matcher.is_accepting() and (not allowed or draw.random() < 0.3):
            return written.decode()
        closing = [byte for byte in allowed if byte in b'"]},@:']
        written.append(draw.choice(closing if closing and draw.random() < 0.3 else allowed))
        assert matcher.consume_token(written[-1])
    return None


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "b.l(ue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour = pydantic.Field(description="of its coat")


class Tree(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    children: list["Tree"] = []
    format: str | None = pydantic.Field(None, deprecated=True, examples=[{"x-guidance": 1}])


class Box(pydantic.BaseModel):
    kind: Literal["box", "crate"]
    holds: Annotated["Box | Cat", pydantic.Field(discriminator="kind")]


PYDANTIC_TYPES = [
    Box,
    Tree,
    dict[Colour, bool],
    dict[Literal["a", "b"], bool],
    tuple[int, str],
    decimal.Decimal,
    bytes,
    pathlib.Path,
    pydantic.SecretStr,
    uuid.UUID,
    pydantic.UUID4,
]


@pytest.mark.parametrize("annotation", PYDANTIC_TYPES, ids=str)
def test_pydantic_accepts_what_its_prepared_schema_allows(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    constraint = prepare_constraint(schema(adapter.json_schema()), "response_format")
    texts = [text for seed in range(8) if (text := sample(constraint, seed))]
    assert texts
    for text in texts:
        assert conforms(constraint, text)
        if annotation is not decimal.Decimal:  # its schema allows any string
            adapter.validate_json(text)


def test_the_openai_sdks_strict_schema_needs_no_respelling():
    constraint = schema(to_strict_json_schema(Tree))
    check_constraint(constraint, "response_format")
    assert conforms(constraint, '{"pet": {"kind": "cat", "lives": 9}, "children": [], "format": null}')


@pytest.mark.parametrize(
    "constraint",
    [
        schema({"type": "object"}),
        schema({"type": "number"}),
        schema({"type": "number", "multipleOf": 0.1, "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
        schema({"type": "integer", "minimum": 3, "maximum": 5, "exclusiveMinimum": True, "format": "int32"}),
        schema({"$schema": DRAFT_7, "type": "array", "items": [{"const": 1.5}], "additionalItems": False}),
        schema({"type": "object", "patternProperties": {r"^\w/\d$": {"type": "null"}}, "additionalProperties": False}),
        schema(pydantic.TypeAdapter(tuple[datetime.datetime, datetime.date, datetime.timedelta]).json_schema()),
        string(minLength=2, maxLength=3),
        string(pattern=r"^[\x00-\x7f]{20}$"),
        string(pattern=r"^\p{L}\s\W.\D$"),
        string(format="email"),
        Constraint("regex", r"\d\w\s.(?i:é|x)*"),
        Constraint("choice", '["yes", "", "😀"]'),
    ],
    ids=lambda constraint: constraint.source[:60],
)
def test_whatever_the_grammar_writes_conforms(constraint):
    check_constraint(constraint, "p")
    texts = [text for seed in range(25) if (text := sample(constraint, seed)) is not None]
    assert texts
    assert [text for text in texts if not conforms(constraint, text)] == []


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (schema({"type": "object"}), ' {"a": 1e999}\n', ["", "[]", '{"a": 1', "{} {}", '{"a": NaN}', "[" * 9999]),
        (schema({"type": "integer"}), "1" * 5000, ["1.5", '"1"', "true"]),
        (schema({"exclusiveMaximum": 1}), "0.99999999999999999999999", ["1", "1.0"]),
        (string(pattern="b+"), r'"a\u0062c"', ['"ac"', r'"\ud800"']),
        (string(format="date"), '"2024-02-29"', ['"tomorrow"']),
        (string(pattern="^(a+)+$"), '"aaa"', ['"' + "a" * 5000 + '!"']),
        (Constraint("regex", "a|bc"), "bc", ["", "b", "abc", "a\n"]),
        (Constraint("regex", "(a+)+"), "a" * 5000, ["a" * 5000 + "!"]),
        (Constraint("choice", '["yes", "no"]'), "no", ["", "No", "yes "]),
    ],
    ids=range(9),
)
def test_only_the_right_form_conforms(constraint, good, bad):
    assert conforms(constraint, good)
    assert [text for text in bad if conforms(constraint, text)] == []


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"properties": {"a": {"not": {"type": "null"}}}}), '"not"'),
        (schema({"if": {"type": "null"}, "then": False}), '"if"'),
        (schema({"propertyNames": {"maxLength": 3}}), "propertyNames"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (schema({"oneOf": [{"const": 1}, {"enum": [2, 1]}]}), "oneOf"),
        (Constraint("regex", "a" * 900 + "(?=b)"), "look-around"),
        (schema({"x-guidance": {"lenient": True}, "not": {}}), "x-guidance"),
        (schema({"$ref": "other.json"}), "$ref must point into"),
        (schema({"$ref": "#/$defs/missing"}), "$defs/missing"),
        (schema({"$ref": "#"}), "no text can satisfy"),
        (schema({"type": "object", "required": True}), "required"),
        (schema({"type": "text"}), "#/type"),
        (schema({"enum": [[2**53 + 1]]}), "enum"),
        (schema([]), "must be a JSON object"),
        (string(format="postcode"), "format: postcode"),
        (string(pattern="(?=a)"), "look-around"),
        (string(minLength="é" * 80), "minLength"),
        (string(minLength=3, maxLength=2), "minLength"),
        (string(description="x" * 300_000), "limit is 262144"),
        (string(pattern="a" * 3000), "limit is 2048"),
        (schema({"properties": {str(i): {} for i in range(501)}}), "limit is 500"),
        (schema({"anyOf": [{}] * 5001}), "5000 subschemas"),
        (schema({"patternProperties": {f"^{i}$": {} for i in range(33)}}), "limit is 32"),
        (chain(3000), "$ref"),
        (Constraint("json_schema", '{"items":' * 65 + "{}" + "}" * 65), "nested"),
        (Constraint("json_schema", '{"a":' * 20_000 + "1" + "}" * 20_000), "nested"),
        (Constraint("regex", "(a"), "unclosed group"),
        (Constraint("regex", r"(a)\1"), "backreferences"),
        (Constraint("regex", "[a&&b]"), "no text can satisfy"),
        (Constraint("choice", "[]"), "at least one"),
        (Constraint("choice", "[1]"), "str"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
@pytest.mark.parametrize("check", [check_constraint, prepare_constraint])
def test_what_cannot_be_enforced_is_refused_by_name(check, constraint, cause):
    with pytest.raises(ApiError) as refusal:
        check(constraint, "response_format")
    assert (as_http(refusal.value).status, refusal.value.param) == (400, "response_format")
    assert cause in str(refusal.value)


def test_a_keyword_that_the_named_draft_would_ignore_is_refused_or_respelled():
    constraint = schema({"$schema": DRAFT_7, "type": "array", "prefixItems": [{"type": "null"}]})
    with pytest.raises(ApiError, match="prefixItems"):
        check_constraint(constraint, "p")
    assert "$schema" not in prepare_constraint(constraint, "p").source


def test_a_choice_between_titled_constants_is_accepted():
    constraint = prepare_constraint(schema({"oneOf": [{"const": n, "title": str(n)} for n in range(3)]}), "p")
    assert [conforms(constraint, text) for text in "23"] == [True, False]


def test_the_longest_allowed_chain_of_references_fits_a_threads_stack():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_constraint, chain(constraints.MAX_REFERENCE_DEPTH // 3 - 1), "p").result()


def test_preparing_keeps_the_order_of_properties_and_the_start():
    constraint = Constraint("json_schema", '{"properties":{"z":{},"a":{}}}', start=7)
    assert prepare_constraint(constraint, "p") == constraint


def test_a_remembered_refusal_names_each_callers_own_field():
    for param in "tools", "response_format":
        with pytest.raises(ApiError, match=f"^{param}: "):
            check_constraint(Constraint("regex", "("), param)
