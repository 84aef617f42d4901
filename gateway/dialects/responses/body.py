"""/v1/responses: the request."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from tokenway.gateway import limits
from tokenway.gateway.dialects.responses.items import InputItem
from tokenway.gateway.dialects.responses.options import ReasoningOptions, TextFormat, TextOptions
from tokenway.gateway.dialects.responses.reply import ResponseReply
from tokenway.gateway.dialects.responses.tools import ResponsesToolChoice, ToolOrNamespace, read_toolset
from tokenway.gateway.dialects.responses.writer import ResponseWriter
from tokenway.gateway.dialects.shared.decoding import shallow
from tokenway.gateway.dialects.shared.settings import LEAVE_OUT, SamplingFields, TokenCount, TopLogprobs
from tokenway.gateway.dialects.shared.turns import join_turns
from tokenway.gateway.dialects.shared.writer import Envelope
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Chat, Message, Request

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "constraint": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_STATELESS = "nothing is stored, so send the whole conversation in `input`"


class ResponsesBody(SamplingFields, kw_only=True):
    model: str
    input: str | Annotated[list[InputItem], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: TokenCount | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[ToolOrNamespace], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    background: bool | None = None
    truncation: str | None = None
    context_management: list[Any] | None = None
    moderation: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None

    REFUSED: ClassVar[Mapping[str, tuple[object, str]]] = {
        "previous_response_id": (None, _STATELESS),
        "conversation": (None, _STATELESS),
        "prompt": (None, "nothing is stored, so send the prompt's text in `instructions`"),
        "background": (False, "nothing is stored, so use `stream`"),
        "truncation": ("disabled", "shorten `input`"),
        "context_management": ([], "shorten `input`"),
        "moderation": (None, LEAVE_OUT),
        "response_format": (None, "use `text.format`"),
        "max_tokens": (None, "use `max_output_tokens`"),
        "stop": ([], "use /v1/chat/completions"),
    }

    def request(self) -> Request:
        self.refuse_unsupported()
        chat = Chat(
            self._messages(),
            read_toolset(self.tools or (), self.tool_choice or "auto", parallel=self.parallel_tool_calls is not False),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            template_variables=shallow(self.chat_template_kwargs or {}, "chat_template_kwargs"),
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return Request(
            model=self.model,
            input=chat,
            stream=bool(self.stream),
            max_tokens=self.max_output_tokens,
            sampling=self.sampling(),
            seed=self.seed,
            logit_bias=self.logit_bias or {},
            top_logprobs=(self.top_logprobs or 0) if scored else None,
            constraint=self.text.constraint() if self.text else None,
            field_names=_FIELD_NAMES,
        )

    def writer(self, envelope: Envelope) -> ResponseWriter:
        reply = ResponseReply(
            id=f"resp_{envelope.id}",
            created_at=envelope.created,
            model=envelope.model,
            instructions=self.instructions,
            max_output_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_logprobs=self.top_logprobs or 0,
            tools=self.tools or [],
            tool_choice=self.tool_choice or "auto",
            parallel_tool_calls=self.parallel_tool_calls is not False,
            text=self.text or TextOptions(TextFormat("text")),
            reasoning=self.reasoning,
            metadata=self.metadata or {},
        )
        return ResponseWriter(envelope, reply)

    def _messages(self) -> list[Message]:
        pieces = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            pieces.append(Message("user", self.input))
        else:
            pieces += [item.message(f"input[{i}]") for i, item in enumerate(self.input or ())]
        # Another server's reasoning comes sealed, and leaves nothing to show the model.
        if turns := join_turns(piece for piece in pieces if piece.reasoning != ""):
            return turns
        raise bad_field("input", "give a string, or at least one message")
