"""Tools, alone or in namespaces, and the choice among them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, to_builtins

from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.shared.chat_tools import FunctionName
from tokenway.gateway.dialects.shared.decoding import shallow
from tokenway.gateway.dialects.shared.tools import Grammar, allowed_tools, custom_tool, forced_hosted, leave_out_hosted
from tokenway.gateway.dialects.shared.turns import required
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_TOOLS
from tokenway.gateway.schema import Tool, Toolset

TOOL_SEARCH = "tool_search"  # a type of tool, and the name that the model knows it by


class OfferedTool(Struct, frozen=True):
    """The function that the model sees, and what the client knows it as."""

    tool: Tool
    type: str
    name: str
    namespace: str | None


class InputFormat(Grammar, kw_only=True, omit_defaults=True):
    type: str


class ToolDefinition(Struct, omit_defaults=True):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    execution: str | None = None  # of a tool search

    @property
    def is_hosted(self) -> bool:
        return self.execution != "client" if self.type == TOOL_SEARCH else self.type not in ("function", "custom")

    def offered(self, param: str, adjustments: Adjustments, namespace: str | None = None) -> Iterator[OfferedTool]:
        if self.is_hosted:
            leave_out_hosted(self.type, f"{param}.type", adjustments)
            return
        name = TOOL_SEARCH if self.type == TOOL_SEARCH else required(self.name, f"{param}.name")
        if self.type == "custom":
            tool = custom_tool(qualified(namespace, name), self.description, self.format, param, adjustments)
        else:
            parameters = shallow(self.parameters, f"{param}.parameters")
            tool = Tool(qualified(namespace, name), self.description, parameters, bool(self.strict))
        yield OfferedTool(tool, self.type, name, namespace)


class ToolOrNamespace(ToolDefinition, omit_defaults=True):
    tools: list[ToolDefinition] | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type != "namespace" and super().is_hosted

    def as_repeated(self) -> dict[str, Any]:
        """A reply has every field of a function, if only as null."""
        nulls = dict.fromkeys(("description", "parameters", "strict")) if self.type == "function" else {}
        return {**nulls, **to_builtins(self)}


class ChosenTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", TOOL_SEARCH)

    def function(self, param: str) -> str:
        if self.is_hosted:
            raise forced_hosted(self.type, f"{param}.type")
        if self.type == TOOL_SEARCH:
            return TOOL_SEARCH
        return qualified(self.namespace, required(self.name, f"{param}.name"))


class ChosenTools(ChosenTool, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTool] | None = None


ResponsesToolChoice = Literal["none", "auto", "required"] | ChosenTools


def qualified(namespace: str | None, name: str) -> str:
    """The one name that the model knows a function by."""
    return f"{namespace}.{name}" if namespace else name


def read_tools(tools: Sequence[ToolOrNamespace], param: str, adjustments: Adjustments) -> Iterator[OfferedTool]:
    for i, tool in enumerate(tools):
        if tool.type == "namespace":
            namespace = required(tool.name, f"{param}[{i}].name")
            for j, member in enumerate(required(tool.tools, f"{param}[{i}].tools")):
                yield from member.offered(f"{param}[{i}].tools[{j}]", adjustments, namespace)
        else:
            yield from tool.offered(f"{param}[{i}]", adjustments)


def with_added(listed: Sequence[OfferedTool], added: Sequence[OfferedTool]) -> list[OfferedTool]:
    """Two searches may find the same tool, or one that is listed already. The latest definition counts."""
    latest = {each.tool.name: each for each in added}
    return [latest.pop(each.tool.name, each) for each in listed] + list(latest.values())


def read_toolset(offered: Sequence[OfferedTool], choice: ResponsesToolChoice, *, parallel: bool) -> Toolset:
    tools = [each.tool for each in offered]
    if len(tools) > MAX_TOOLS:
        raise bad_field("tools", f"{len(tools)} functions, and the most is {MAX_TOOLS}")
    if isinstance(choice, str):
        return Toolset(tools, choice, parallel=parallel)
    if choice.type != "allowed_tools":
        return Toolset(tools, "required", choice.function("tool_choice"), parallel=False)
    listed = required(choice.tools, "tool_choice.tools")
    names = {tool.function(f"tool_choice.tools[{i}]") for i, tool in enumerate(listed) if not tool.is_hosted}
    return Toolset(allowed_tools(tools, names), required(choice.mode, "tool_choice.mode"), parallel=parallel)
