"""How one model is prompted, and how what it writes is read."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from tokenway.gateway.errors import ApiError, bad_field
from tokenway.gateway.schema import Chat, Message, ToolCall, Toolset
from tokenway.gateway.text.formats.output import OutputParser, ReasoningFormat
from tokenway.gateway.text.formats.template import ChatTemplate, shipped_templates
from tokenway.gateway.text.formats.tool_calls import CallReader
from tokenway.gateway.text.formats.tool_formats import TOOL_FORMATS, ToolFormat, detect_tool_format
from tokenway.gateway.text.formats.tool_prompts import describe_tools
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

# Marks the end of a message, to find it again in the rendered text. Its last space shows whether the template trims.
_END_MARK = f"{secrets.randbits(128):039d} "
_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


class Rendered(Struct, frozen=True):
    text: str  # with the control tokens that users typed still masked
    opening: str  # the text up to the end of the first user message, which later turns repeat


class ModelFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, ChatTemplate],
        *,
        tool_format: str | None = None,
        reasoning: bool = True,
        parse_control_tokens: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self.template = templates.get("default")
        self._tool_template = templates.get("tool_use", self.template)
        native = None
        if self._tool_template and "tools" in self._tool_template.variables:
            native = TOOL_FORMATS[tool_format] if tool_format else detect_tool_format(self._tool_template.source)
        # Where the template cannot show tools in a form that we can read back, the gateway describes them itself.
        self._describes_tools = native is None
        self.tool_format: ToolFormat = native or TOOL_FORMATS["hermes"]
        self.reasoning = ReasoningFormat() if reasoning else None
        self.end_of_turn = self._find_end_of_turn()
        self.end_ids = tokenizer.end_ids if self.end_of_turn is None else tokenizer.end_ids | {self.end_of_turn}

    def render(self, chat: Chat) -> Rendered:
        toolset = chat.toolset if chat.toolset and chat.toolset.mode != "none" else None
        messages, tools = chat.messages, toolset.tools if toolset else None
        uses_tools = bool(tools) or any(message.tool_calls or message.role == "tool" for message in messages)
        if uses_tools and self._describes_tools:
            messages, tools, uses_tools = describe_tools(messages, toolset), None, False
        template = self._tool_template if uses_tools else self.template
        if template is None:
            raise bad_field(
                "messages",
                "this model has no chat template: use /v1/completions, or serve it with --template "
                f"and a Jinja file or one of {', '.join(shipped_templates())}",
            )
        variables = {
            "documents": None,
            **_chosen_variables(chat, template),
            "messages": [self._message_data(message) for message in messages],
            # Never an empty list: some templates test `tools is not none`, and then order the model to call one.
            "tools": [{"type": "function", "function": tool.signature()} for tool in tools] if tools else None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        if not self._parse_control_tokens:
            variables = self._tokenizer.controls.mask(variables)
        text = (
            self._render_open(template, variables) if chat.continue_final_message else self._render(template, variables)
        )
        return Rendered(text, _opening(text, variables["messages"]))

    def opens_reasoning(self, prompt: str) -> bool:
        return self.reasoning is not None and self.reasoning.opened_by(prompt)

    def expects_reasoning(self, prompt: str) -> bool:
        """Whether the model is likely to think after this prompt."""
        if not (self.reasoning and self.template) or prompt.rstrip().endswith(self.reasoning.closer):
            return False
        return self.reasoning.closer in self.template.source or self.opens_reasoning(prompt)

    def end_of_reasoning(self) -> list[int]:
        """The ids that close a block, and lead to the answer."""
        assert self.reasoning
        return self._tokenizer.encode(f"\n{self.reasoning.closer}\n\n")

    def without_overrun(self, ids: Sequence[int]) -> list[int] | None:
        """If the last of `ids` closes the block and runs on into the answer, as `>{` does, what to write instead."""
        assert self.reasoning
        closer, spell = self.reasoning.closer.encode(), self._tokenizer.spell
        overrun = spell(ids[-len(closer) :]).rpartition(closer)[2]
        return self._tokenizer.encode_plain(spell(ids[-1:]).removesuffix(overrun).decode()) if overrun.strip() else None

    def parser(self, toolset: Toolset | None, *, may_think: bool, opened: bool) -> OutputParser:
        calls = CallReader(self.tool_format, toolset) if toolset else None
        return OutputParser(self.reasoning if may_think else None, calls, opened=opened)

    def _render(self, template: ChatTemplate, variables: Mapping[str, Any]) -> str:
        try:
            return template.render({**self._tokenizer.special_tokens, **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = self._tokenizer.controls.unmask(str(error))
            raise bad_field("messages", f"the model's chat template refuses them: {cause:.300}") from None

    def _render_open(self, template: ChatTemplate, variables: Mapping[str, Any]) -> str:
        """The conversation up to the last character of its last message."""
        variables["messages"][-1]["content"] += _END_MARK
        text, mark, after = self._render(template, variables).rpartition(_END_MARK.strip())
        if not mark:
            raise bad_field("continue_final_message", "the model's chat template leaves the final message out")
        return text if after.startswith(" ") else text.rstrip()

    def _message_data(self, message: Message) -> dict[str, Any]:
        data: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.name:
            data["name"] = message.name
        if message.reasoning:
            data["reasoning_content"] = data["thinking"] = message.reasoning
        if message.tool_calls:
            data["tool_calls"] = [self._call_data(call) for call in message.tool_calls]
        if message.tool_call_id:
            data["tool_call_id"] = self.tool_format.prompt_id(message.tool_call_id)
        return data

    def _call_data(self, call: ToolCall) -> dict[str, Any]:
        function = {"name": call.name, "arguments": msgspec.json.decode(call.arguments)}
        return {"id": self.tool_format.prompt_id(call.id), "type": "function", "function": function}

    def _find_end_of_turn(self) -> int | None:
        """The control token that the template puts straight after an answer, or else the model's EOS."""
        exchange = Chat([Message("user", "?"), Message("assistant", _END_MARK)], add_generation_prompt=False)
        try:
            after = self.render(exchange).text.partition(_END_MARK.strip())[2]
        except ApiError:
            after = ""
        for text in (after.lstrip(), self._tokenizer.special_tokens.get("eos_token", "")):
            if isinstance(first := next(self._tokenizer.controls.split(text), None), int):
                return first
        return min(self._tokenizer.end_ids, default=None)


def _chosen_variables(chat: Chat, template: ChatTemplate) -> Mapping[str, Any]:
    if reserved := _RESERVED_VARIABLES.intersection(chat.template_variables):
        raise bad_field("chat_template_kwargs", f"`{min(reserved)}` is set by the request itself")
    effort = chat.reasoning_effort
    if effort is None:
        return chat.template_variables
    if effort != "none" and template.variables.isdisjoint({"reasoning_effort", "enable_thinking"}):
        raise bad_field("reasoning_effort", "this model's chat template has no setting for it", code="unsupported")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **chat.template_variables}


def _opening(text: str, messages: Sequence[Mapping[str, Any]]) -> str:
    end = 0
    for message in messages:
        if (start := text.find(content := message["content"].strip(), end)) < 0:
            return text
        end = start + len(content)
        if message["role"] == "user":
            return text[:end]
    return text
