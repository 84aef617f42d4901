"""/v1/messages and /v1/messages/count_tokens: the request."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from tokenway.gateway import limits
from tokenway.gateway.dialects.anthropic.content import PlainBlock, Turn, system_messages
from tokenway.gateway.dialects.anthropic.reply import MessageWriter
from tokenway.gateway.dialects.shared.conversation import FunctionName
from tokenway.gateway.dialects.shared.decoding import Refusing, shallow
from tokenway.gateway.dialects.shared.settings import StopStrings, TokenCount, schema_constraint
from tokenway.gateway.dialects.shared.turns import join_turns, not_a_function, required
from tokenway.gateway.dialects.shared.writer import Envelope, encode
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Chat, Message, Request, SamplingChoices, Share, Temperature, Tool, Toolset, TopK


class ClientTool(Struct):
    type: str | None = None
    name: FunctionName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    def tool(self, param: str) -> Tool:
        if self.type and self.type != "custom":
            raise not_a_function(f"{param}.type", self.type)
        examples = shallow(self.input_examples or [], f"{param}.input_examples")
        lines = [self.description, *(f"Example input: {encode(example).decode()}" for example in examples)]
        schema = shallow(required(self.input_schema, f"{param}.input_schema"), f"{param}.input_schema")
        description = "\n".join(filter(None, lines)) or None
        return Tool(required(self.name, f"{param}.name"), description, schema, bool(self.strict))


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def among(self, tools: list[Tool]) -> Toolset:
        if self.type == "tool":
            return Toolset(tools, "required", required(self.name, "tool_choice.name"), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return Toolset(tools, mode, parallel=not self.disable_parallel_tool_use)


class Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct):
    type: str
    keep: str | dict[str, Any] | None = None

    @property
    def keeps_everything(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(Struct):
    edits: list[ContextEdit] = []


class CountTokensBody(Refusing, kw_only=True):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[PlainBlock] | None = None
    tools: Annotated[list[ClientTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None

    container: str | dict[str, Any] | None = None
    mcp_servers: list[Any] | None = None
    thread: dict[str, Any] | None = None
    compaction: dict[str, Any] | None = None

    REFUSED: ClassVar[Mapping[str, tuple[object, str]]] = {
        "container": (None, "this server runs no code"),
        "mcp_servers": ([], "call them from the client, and list their tools in `tools`"),
        "thread": (None, "nothing is stored, so send the whole conversation in `messages`"),
        "compaction": (None, "shorten `messages`"),
    }
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        "continue_final_message": "messages",
        "reasoning_effort": "output_config.effort",
        "stop": "stop_sequences",
    }

    def chat(self) -> Chat:
        self.refuse_unsupported()
        if self.context_management and not all(edit.keeps_everything for edit in self.context_management.edits):
            raise bad_field("context_management", "is not supported: shorten `messages`", code="unsupported")
        tools = [tool.tool(f"tools[{i}]") for i, tool in enumerate(self.tools or ())]
        messages = self._messages()
        effort = self.output_config.effort if self.output_config else None
        variables: dict[str, Any] = {"enable_thinking": bool(self.thinking and self.thinking.type != "disabled")}
        if effort == "high":  # the API's default, so a template with no such setting is no reason to refuse
            variables["reasoning_effort"], effort = effort, None
        return Chat(
            messages,
            (self.tool_choice or ToolUseChoice("auto")).among(tools),
            continue_final_message=messages[-1].role == "assistant",
            reasoning_effort=effort,
            template_variables=variables,
        )

    def _messages(self) -> list[Message]:
        pieces = [piece for i, turn in enumerate(self.messages) for piece in turn.messages(f"messages[{i}]")]
        messages = join_turns([*system_messages(self.system or []), *pieces])
        if messages[-1:] == [Message("assistant", tool_calls=[])]:  # an empty prefill
            messages.pop()
        if not (pieces and messages):
            raise bad_field("messages", "they have no content")
        if messages[-1].tool_calls:
            raise bad_field("messages", "a tool_use block must be followed by a user message with its tool_result")
        return messages


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: TokenCount
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`

    def request(self) -> Request:
        form = (self.output_config and self.output_config.format) or self.output_format
        form_field = "output_format" if form and form is self.output_format else "output_config.format"
        return Request(
            model=self.model,
            input=self.chat(),
            stream=bool(self.stream),
            max_tokens=self.max_tokens,
            clips_max_tokens=True,
            reasoning_budget=self._budget(),
            sampling=SamplingChoices(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            stop=self.stop_sequences or (),
            constraint=schema_constraint(form.schema, form_field) if form else None,
            field_names={**self.FIELD_NAMES, "constraint": form_field},
        )

    def writer(self, envelope: Envelope) -> MessageWriter:
        omits_thinking = self.thinking is not None and self.thinking.display == "omitted"
        return MessageWriter(envelope, self.max_tokens, omits_thinking=omits_thinking)

    def _budget(self) -> int | None:
        if self.thinking is None or self.thinking.type == "adaptive":
            return None
        return (
            0 if self.thinking.type == "disabled" else required(self.thinking.budget_tokens, "thinking.budget_tokens")
        )
