"""/v1/chat/completions: the request."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenway.gateway.dialects.chat.writer import ChatWriter
from tokenway.gateway.dialects.shared.conversation import Messages, ToolChoice, Tools, read_chat, read_toolset
from tokenway.gateway.dialects.shared.settings import LEAVE_OUT, Settings, TokenCount, TopLogprobs
from tokenway.gateway.dialects.shared.writer import Envelope
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Request


class ChatBody(Settings, kw_only=True):
    messages: Messages
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | TopLogprobs | None = None  # an integer is Together's dialect
    top_logprobs: TopLogprobs | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    functions: list[Any] | None = None
    function_call: str | dict[str, Any] | None = None
    modalities: list[str] | None = None
    audio: dict[str, Any] | None = None
    web_search_options: dict[str, Any] | None = None
    verbosity: str | None = None
    chat_template: str | None = None
    documents: list[Any] | None = None
    add_special_tokens: bool | None = None

    REFUSED: ClassVar[Mapping[str, tuple[object, str]]] = {
        **Settings.REFUSED,
        "functions": ([], "use `tools`"),
        "function_call": ("none", "use `tool_choice`"),
        "modalities": (["text"], "this server makes text only"),
        "audio": (None, "this server makes text only"),
        "web_search_options": (None, LEAVE_OUT),
        "verbosity": ("medium", LEAVE_OUT),
        "chat_template": (None, "the operator sets each model's template"),
        "documents": ([], "put them in `chat_template_kwargs`"),
        "add_special_tokens": (False, "in chat, the template adds them"),
    }

    def request(self) -> Request:
        chat = read_chat(self.messages, read_toolset(self.tools, self.tool_choice, self.parallel_tool_calls), self)
        newer = self.max_completion_tokens is not None
        return self.build_request(
            chat,
            max_tokens=self.max_completion_tokens if newer else self.max_tokens,
            top_logprobs=self._alternatives(),
            field_names={"max_tokens": "max_completion_tokens"} if newer else {},
        )

    def writer(self, envelope: Envelope) -> ChatWriter:
        return ChatWriter(
            envelope,
            logprobs=None if self._alternatives() is None else "openai" if self.logprobs is True else "together",
            echo=bool(self.echo),
            token_ids=bool(self.return_token_ids),
            include_usage=self.include_usage,
        )

    def _alternatives(self) -> int | None:
        if self.logprobs is None or self.logprobs is False:
            if self.top_logprobs:
                raise bad_field("top_logprobs", "needs `logprobs` to be true")
            return None
        if self.top_logprobs is not None:
            return self.top_logprobs
        return 0 if self.logprobs is True else self.logprobs
