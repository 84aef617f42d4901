"""A constraint as it is enforced: a grammar holds what it can, and the finished text is checked against the whole."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from tokenway.backends import Constraint
from tokenway.backends.json_schema import Schema
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.schema import Tool
from tokenway.gateway.text.constraints.checks import (
    check_constraint,
    check_validity,
    fault_of,
    prepare_constraint,
    read_schema,
)
from tokenway.gateway.text.constraints.json_schemas import as_definition, respell
from tokenway.gateway.text.constraints.relaxing import NO_GRAMMAR_HOLDS, SOME_GRAMMARS_HOLD, relax, relax_strings

MAX_TOOL_CHARACTERS = 2**20  # in all
_MAY_ADD_PROPERTIES = frozenset({"patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"})


class Form(Struct, frozen=True):
    held: Constraint  # what an engine is given
    whole: Constraint
    param: str  # the field that it came from
    subject: str = ""  # which part of that field, for errors

    def fault(self, text: str) -> str | None:
        return fault_of(self.whole, text)

    def loosened(self, refusal: str) -> "Form | None":
        """Without the keyword that an engine's `refusal` names, or else without all that engines differ in."""
        if self.held.kind != "json_schema":
            return None
        schema = json.loads(self.held.source)
        named = [keyword for keyword in SOME_GRAMMARS_HOLD if repr(keyword) in refusal]
        dropped = relax(schema, named) or relax(schema, SOME_GRAMMARS_HOLD)
        return self._holding(schema, dropped) if dropped else None

    def of_property(self, key: str) -> "Form":
        """The grammar for one member of the object."""
        schema = json.loads(self.held.source)
        member = schema["properties"][key]
        if "$ref" in json.dumps(member):
            moved = as_definition(schema, "tool")
            member = {**moved["properties"][key], "$defs": {"tool": moved}}
        return msgspec.structs.replace(self, held=_constraint({} if member is True else member))

    def _holding(self, schema: Schema, dropped: set[str]) -> "Form":
        cause = f"no grammar here can hold {', '.join(sorted(dropped))}, so only the finished answer can be checked"
        adjust(self.param, "schema", self.subject + cause)
        return msgspec.structs.replace(self, held=_constraint(schema))


def prepare_form(constraint: Constraint, param: str, subject: str = "") -> Form:
    """Raises InvalidRequestError for one that is malformed, too large, or impossible."""
    try:
        try:
            prepared = prepare_constraint(constraint, param)
        except InvalidRequestError as refusal:
            return _relaxed(constraint, param, subject, refusal)
    except InvalidRequestError as error:
        cause = str(error).removeprefix(f"{param}: ").removeprefix(subject)
        raise bad_field(param, subject + cause, code=error.code) from None
    return Form(prepared, prepared, param, subject)


def arguments_forms(tools: Sequence[Tool]) -> dict[str, Form]:
    constraints = {tool.name: _constraint(_arguments_schema(tool.parameters)) for tool in tools}
    if (size := sum(len(constraint.source) for constraint in constraints.values())) > MAX_TOOL_CHARACTERS:
        raise bad_field(
            "tools", f"the schemas to enforce have {size} characters, and the limit is {MAX_TOOL_CHARACTERS}"
        )
    return {name: prepare_form(constraint, "tools", f"{name:.100}: ") for name, constraint in constraints.items()}


def _relaxed(constraint: Constraint, param: str, subject: str, refusal: InvalidRequestError) -> Form:
    if constraint.kind != "json_schema" or "cannot be enforced" not in str(refusal):
        raise refusal
    schema = read_schema(constraint.source)
    respell(schema)
    whole = _constraint(schema)
    check_validity(whole, param)
    dropped = relax(schema, NO_GRAMMAR_HOLDS) | relax_strings(schema)
    for more in ((), ("oneOf",), ("allOf", "patternProperties")):
        dropped |= relax(schema, more)
        try:
            check_constraint(_constraint(schema), param)
        except InvalidRequestError as error:
            refusal = error
        else:
            return Form(whole, whole, param, subject)._holding(schema, dropped)
    raise refusal


def _arguments_schema(parameters: Mapping[str, Any] | None) -> Schema:
    schema = dict(parameters or {"properties": {}})
    if "$ref" not in schema:
        schema.setdefault("type", "object")
    # JSON Schema allows further properties unless told otherwise, but no function wants arguments it did not list.
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
        and _MAY_ADD_PROPERTIES.isdisjoint(schema)
    ):
        schema.setdefault("additionalProperties", False)
    return schema


def _constraint(schema: Schema) -> Constraint:
    return Constraint("json_schema", msgspec.json.encode(schema).decode())
