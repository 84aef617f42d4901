"""Writes calls from their syntax alone, for a model whose template does not."""

import json
from collections.abc import Sequence

from tokenway.gateway.schema import ToolCall
from tokenway.gateway.text.formats.literals import as_json, as_object
from tokenway.gateway.text.formats.syntax import PLACEHOLDER, CallSyntax


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    return syntax.begin + syntax.between.join(_write_call(syntax, call) for call in calls) + syntax.end


def _write_call(syntax: CallSyntax, call: ToolCall) -> str:
    arguments = call.arguments
    if syntax.arguments != "json":
        arguments = _write_arguments(syntax, json.loads(arguments))
    whole = as_object(dict(zip(syntax.keys, (as_json(call.name), arguments), strict=True)))
    return _filled(syntax.call, name=call.name, arguments=arguments, object=whole, id=call.id, any="0")


def _write_arguments(syntax: CallSyntax, arguments: dict[str, object]) -> str:
    if syntax.arguments == "python":
        return ", ".join(f"{key}={_literal(value, syntax)}" for key, value in arguments.items())
    if syntax.arguments == "quoted":
        return _literal(arguments, syntax)
    return "".join(_tagged(key, value, syntax) for key, value in arguments.items())


def _tagged(key: str, value: object, syntax: CallSyntax) -> str:
    if isinstance(value, str):
        return _filled(syntax.argument, key=key, value=value, type="true")
    text = as_json(value)
    if syntax.nested and value and isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else (("item", item) for item in value)
        text = "".join(_tagged(inner_key, item, syntax) for inner_key, item in children)
    return _filled(syntax.argument, key=key, value=text, type="false")


def _literal(value: object, syntax: CallSyntax) -> str:
    comma = "," if syntax.quote else ", "
    match value:
        case str() if syntax.quote:
            return f"{syntax.quote}{value}{syntax.quote}"
        case list():
            return f"[{comma.join(_literal(item, syntax) for item in value)}]"
        case dict():
            keys = (f"{key}:" if syntax.quote else f"{as_json(key)}: " for key in value)
            return (
                "{" + comma.join(key + _literal(it, syntax) for key, it in zip(keys, value.values(), strict=True)) + "}"
            )
        case bool() | None if not syntax.quote:
            return repr(value)
    return as_json(value)


def _filled(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], pattern)
