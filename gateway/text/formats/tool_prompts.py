"""Getting a model to call tools: by grammar when it must, and in words when its template has none for them."""

import json
from collections.abc import Sequence
from itertools import groupby

from tokenway.backends.json_schema import Schema
from tokenway.gateway.schema import Message, Tool, Toolset
from tokenway.gateway.text.constraints.json_schemas import as_definition

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> tags."""

_MAY_ADD_PROPERTIES = frozenset({"patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"})


def forced_call_schema(toolset: Toolset) -> Schema:
    """The form of a reply that must call: one `{"name", "arguments"}` object, or a list where several are allowed."""
    definitions: Schema = {}
    calls: list[Schema] = []
    for tool in toolset.tools:
        if toolset.only in (None, tool.name):
            key = f"tool{len(calls)}"
            definitions[key] = _arguments_schema(tool, key)
            calls.append(
                {
                    "type": "object",
                    "properties": {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/{key}"}},
                    "required": ["name", "arguments"],
                    "additionalProperties": False,
                }
            )
    call = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if toolset.only is None and toolset.parallel:
        return {"type": "array", "items": call, "minItems": 1, "$defs": definitions}
    return {**call, "$defs": definitions}


def _arguments_schema(tool: Tool, key: str) -> Schema:
    schema = as_definition(tool.parameters or {"properties": {}}, key)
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


def describe_tools(messages: Sequence[Message], toolset: Toolset | None) -> list[Message]:
    """The same conversation in system, user and assistant turns alone, with tools and calls in the Hermes format."""
    turns: list[Message] = []
    after_results = False
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
            turns.append(Message("user", "\n".join(results)))
        else:
            first, *rest = map(_with_calls_as_text, group)
            if after_results and first.role == "user":  # many templates refuse two user turns in a row
                first = Message("user", f"{turns.pop().content}\n\n{first.content}", first.name)
            turns += [first, *rest]
        after_results = are_results
    if toolset and toolset.tools:
        signatures = (json.dumps(tool.signature(), ensure_ascii=False) for tool in toolset.tools)
        instructions = _INSTRUCTIONS.format(tools="\n".join(signatures))
        own = turns.pop(0).content if turns and turns[0].role == "system" else ""
        turns.insert(0, Message("system", f"{own}\n\n{instructions}" if own else instructions))
    return turns


def _with_calls_as_text(message: Message) -> Message:
    parts = [message.content] if message.content else []
    for call in message.tool_calls:
        name = json.dumps(call.name, ensure_ascii=False)
        parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {call.arguments or "{}"}}}\n</tool_call>')
    return Message(message.role, "\n".join(parts), message.name, message.reasoning)
