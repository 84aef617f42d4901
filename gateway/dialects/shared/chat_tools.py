"""Tools and the choice among them, as the Chat Completions API spells them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenway.gateway import limits
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.shared.decoding import shallow
from tokenway.gateway.dialects.shared.tools import Grammar, allowed_tools, custom_tool, forced_hosted, leave_out_hosted
from tokenway.gateway.dialects.shared.turns import required
from tokenway.gateway.schema import Tool, Toolset

FunctionName = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self, param: str = "tools") -> Tool:
        return Tool(self.name, self.description, shallow(self.parameters, param), bool(self.strict))


class CustomFormat(Struct):
    grammar: Grammar | None = None


class Custom(Struct):
    name: FunctionName
    description: str | None = None
    format: CustomFormat | None = None


class ToolBody(Struct):
    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None

    def tool(self, param: str, adjustments: Adjustments) -> Tool | None:
        if self.type == "function":
            return required(self.function, f"{param}.function").tool()
        if self.type == "custom":
            custom = required(self.custom, f"{param}.custom")
            grammar = custom.format.grammar if custom.format else None
            return custom_tool(custom.name, custom.description, grammar, f"{param}.custom", adjustments)
        leave_out_hosted(self.type, f"{param}.type", adjustments)
        return None


class Named(Struct):
    name: str


class NamedChoice(Struct):
    type: str = "function"
    function: Named | None = None
    custom: Named | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def name(self, param: str) -> str:
        if self.is_hosted:
            raise forced_hosted(self.type, f"{param}.type")
        return required(self.custom if self.type == "custom" else self.function, f"{param}.{self.type}").name


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class ChoiceBody(NamedChoice):
    allowed_tools: AllowedTools | None = None


Tools = Annotated[list[ToolBody], Meta(max_length=limits.MAX_TOOLS)]
Functions = Annotated[list[Function], Meta(max_length=limits.MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | ChoiceBody
FunctionChoice = Literal["none", "auto"] | Named


def read_toolset(
    tools: Tools | None, adjustments: Adjustments, choice: ToolChoice | None = None, parallel: bool | None = None
) -> Toolset:
    offered = [tool for i, body in enumerate(tools or ()) if (tool := body.tool(f"tools[{i}]", adjustments))]
    if not isinstance(choice, ChoiceBody):
        return Toolset(offered, choice or "auto", parallel=parallel is not False)
    if choice.type != "allowed_tools":
        return Toolset(offered, "required", choice.name("tool_choice"), parallel=False)
    param = "tool_choice.allowed_tools"
    allowed = required(choice.allowed_tools, param)
    names = {tool.name(f"{param}.tools[{i}]") for i, tool in enumerate(allowed.tools) if not tool.is_hosted}
    return Toolset(allowed_tools(offered, names), allowed.mode, parallel=parallel is not False)


def read_functions(functions: Functions, choice: FunctionChoice | None) -> Toolset:
    """The older spelling, whose reply has room for one call."""
    offered = [function.tool("functions") for function in functions]
    if isinstance(choice, Named):
        return Toolset(offered, "required", choice.name, parallel=False)
    return Toolset(offered, choice or "auto", parallel=False)
