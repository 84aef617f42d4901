"""Tells a model of its tools in words, where its template has no place for them."""

from collections.abc import Sequence

from tokenway.gateway.schema import Message, Tool, ToolCall
from tokenway.gateway.text.formats.literals import as_json
from tokenway.gateway.text.formats.turns import Turns, WriteCalls

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
{example}
You are then given its result."""

_EXAMPLE = ToolCall("function_name", '{"argument_name": "its value"}', "abcdefghi")


def describe_tools(turns: Turns, tools: Sequence[Tool], write: WriteCalls) -> Turns:
    signatures = "\n".join(as_json(tool.signature()) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=signatures, example=write([_EXAMPLE]))
    if turns and turns[0].role == "system":
        return [Message("system", f"{turns[0].content}\n\n{instructions}".lstrip()), *turns[1:]]
    return [Message("system", instructions), *turns]
