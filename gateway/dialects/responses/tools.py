"""Function tools, alone or in namespaces, and the choice among them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokenway.gateway.dialects.shared.conversation import FunctionName
from tokenway.gateway.dialects.shared.decoding import shallow
from tokenway.gateway.dialects.shared.turns import not_a_function, required
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_TOOLS
from tokenway.gateway.schema import Tool, Toolset


class FunctionTool(Struct, omit_defaults=True):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self, param: str, namespace: str | None = None) -> Tool:
        if self.type != "function":
            raise not_a_function(f"{param}.type", self.type)
        name = qualified(namespace, required(self.name, f"{param}.name"))
        return Tool(name, self.description, shallow(self.parameters, f"{param}.parameters"), bool(self.strict))


class ToolOrNamespace(FunctionTool, omit_defaults=True):
    tools: list[FunctionTool] | None = None


class ChosenTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None

    def function(self, param: str) -> str:
        if self.type != "function":
            raise not_a_function(f"{param}.type", self.type)
        return qualified(self.namespace, required(self.name, f"{param}.name"))


class ChosenTools(ChosenTool, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTool] | None = None


ResponsesToolChoice = Literal["none", "auto", "required"] | ChosenTools


def qualified(namespace: str | None, name: str) -> str:
    """The one name that the model knows a function by."""
    return f"{namespace}.{name}" if namespace else name


def namespaced(tools: Sequence[ToolOrNamespace]) -> dict[str, tuple[str, str]]:
    """From a qualified name back to its namespace and its own name."""
    return {
        qualified(group.name, tool.name): (group.name, tool.name)
        for group in tools
        for tool in group.tools or ()
        if group.type == "namespace" and group.name and tool.name
    }


def read_toolset(tools: Sequence[ToolOrNamespace], choice: ResponsesToolChoice, *, parallel: bool) -> Toolset:
    offered = list(_functions(tools))
    if len(offered) > MAX_TOOLS:
        raise bad_field("tools", f"{len(offered)} functions, and the most is {MAX_TOOLS}")
    if isinstance(choice, str):
        return Toolset(offered, choice, parallel=parallel)
    if choice.type != "allowed_tools":
        return Toolset(offered, "required", choice.function("tool_choice"), parallel=False)
    listed = required(choice.tools, "tool_choice.tools")
    allowed = {tool.function(f"tool_choice.tools[{i}]") for i, tool in enumerate(listed)}
    if unknown := allowed.difference(tool.name for tool in offered):
        raise bad_field("tool_choice", f"there is no function named {min(unknown)!r:.100} in `tools`")
    mode = required(choice.mode, "tool_choice.mode")
    return Toolset([tool for tool in offered if tool.name in allowed], mode, parallel=parallel)


def _functions(tools: Sequence[ToolOrNamespace]) -> Iterator[Tool]:
    for i, tool in enumerate(tools):
        if tool.type == "namespace":
            namespace = required(tool.name, f"tools[{i}].name")
            for j, member in enumerate(required(tool.tools, f"tools[{i}].tools")):
                yield member.tool(f"tools[{i}].tools[{j}]", namespace)
        else:
            yield tool.tool(f"tools[{i}]")
