"""OpenAI's messages and tools, as clients really send them."""

from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from tokenway.gateway import limits
from tokenway.gateway.dialects.shared.decoding import call_arguments, not_text, shallow
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Chat, Message, Tool, ToolCall, Toolset

FunctionName = Annotated[str, Meta(min_length=1, max_length=256)]


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str = ""


class CallBody(Struct):
    function: FunctionCall
    id: str | None = None


class MessageBody(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallBody] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    audio: dict[str, Any] | None = None

    def message(self, position: int) -> Message:
        if self.function_call:
            raise bad_field(f"messages[{position}].function_call", "is not supported: use `tool_calls`")
        if self.audio:
            raise not_text(f"messages[{position}].audio", "audio")
        calls = [
            ToolCall(
                call.function.name,
                call_arguments(call.function.arguments, f"messages[{position}].tool_calls[{i}].function.arguments"),
                call.id or "",
            )
            for i, call in enumerate(self.tool_calls or ())
        ]
        role = "system" if self.role == "developer" else self.role
        reasoning = self.reasoning_content or self.reasoning
        return Message(role, self._text(position), self.name, reasoning, calls, self.tool_call_id)

    def _text(self, position: int) -> str:
        if isinstance(self.content, str):
            return self.content
        if self.content is None:
            if self.role != "assistant":
                raise bad_field(f"messages[{position}].content", f"a {self.role} message must have content")
            return self.refusal or ""
        texts = []
        for i, part in enumerate(self.content):
            if part.type not in ("text", "refusal"):
                raise not_text(f"messages[{position}].content[{i}]", part.type)
            if (text := part.text if part.type == "text" else part.refusal) is None:
                raise bad_field(f"messages[{position}].content[{i}].{part.type}", "this field is required")
            texts.append(text)
        return "\n".join(texts)


class Function(Struct):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, shallow(self.parameters, "tools"), bool(self.strict))


class ToolBody(Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedFunction(Struct):
    name: str


class NamedChoice(Struct):
    function: NamedFunction
    type: Literal["function"] = "function"


Messages = Annotated[list[MessageBody], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[ToolBody], Meta(max_length=limits.MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice


def read_toolset(tools: Tools | None, choice: ToolChoice | None = None, parallel: bool | None = None) -> Toolset:
    offered = [tool.function.tool() for tool in tools or ()]
    if isinstance(choice, NamedChoice):
        return Toolset(offered, "required", choice.function.name, parallel=False)
    return Toolset(offered, choice or "auto", parallel=parallel is not False)


class TemplateFields(Protocol):
    """What a body may say about how its messages are rendered."""

    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    reasoning_effort: str | None


def read_chat(messages: Messages, toolset: Toolset, body: TemplateFields) -> Chat:
    if body.continue_final_message and body.add_generation_prompt:
        raise bad_field("continue_final_message", "cannot be combined with add_generation_prompt")
    variables = body.chat_template_kwargs
    return Chat(
        [message.message(position) for position, message in enumerate(messages)],
        toolset,
        continue_final_message=bool(body.continue_final_message),
        add_generation_prompt=body.add_generation_prompt is not False,
        reasoning_effort=body.reasoning_effort,
        template_variables=shallow(variables, "chat_template_kwargs") if variables else {},
    )


class MessagesOrPrompt(Struct, kw_only=True):
    messages: Messages | None = None
    prompt: str | list[int] | None = None
    add_special_tokens: bool | None = None  # to `prompt`
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None

    def model_input(self) -> Chat | str | list[int]:
        if self.messages is not None and self.prompt is None:
            return read_chat(self.messages, read_toolset(self.tools), self)
        if self.messages is not None or self.prompt is None:
            raise bad_field("messages", "give either `messages` or `prompt`")
        return self.prompt
