"""Anthropic's messages and their content blocks."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from tokenway.gateway.dialects.anthropic.signatures import omitted_text
from tokenway.gateway.dialects.shared.decoding import not_text, shallow
from tokenway.gateway.dialects.shared.turns import required
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Message, ToolCall

Role = Literal["system", "user", "assistant"]
_SPEAKERS = {"thinking": "assistant", "redacted_thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
# Claude Code puts this ahead of its system prompt. It is no instruction, and it varies, defeating prefix caches.
_BILLING_HEADER = "x-anthropic-billing-header:"


class PlainBlock(Struct):
    type: str
    text: str | None = None

    def plain_text(self, param: str) -> str:
        if self.type != "text":
            raise not_text(param, self.type)
        return required(self.text, f"{param}.text")


class InputBlock(PlainBlock):
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[PlainBlock] | dict[str, Any] | None = None  # an object in a hosted tool's result
    is_error: bool | None = None

    def messages(self, role: Role, param: str) -> Iterator[Message]:
        if (speaker := _SPEAKERS.get(self.type, role)) != role:
            raise bad_field(param, f"a {self.type} block belongs in a message whose role is {speaker}")
        match self.type:
            case "thinking" | "redacted_thinking":
                if text := self.thinking or omitted_text(self.signature or "", f"{param}.signature"):
                    yield Message("assistant", reasoning=text)
            case "tool_use":
                arguments = encode(shallow(required(self.input, f"{param}.input"), f"{param}.input")).decode()
                call = ToolCall(required(self.name, f"{param}.name"), arguments, required(self.id, f"{param}.id"))
                yield Message("assistant", tool_calls=[call])
            case "tool_result":
                call_id = required(self.tool_use_id, f"{param}.tool_use_id")
                yield Message("tool", self._result(f"{param}.content"), tool_call_id=call_id)
            case _:
                yield Message(role, self.plain_text(param))

    def _result(self, param: str) -> str:
        if isinstance(self.content, dict):
            raise bad_field(param, "must be a string or a list of blocks")
        if isinstance(self.content, list):
            text = "\n".join(block.plain_text(f"{param}[{i}]") for i, block in enumerate(self.content))
        else:
            text = self.content or ""
        return f"Error: {text}" if self.is_error else text  # templates have no other place to say so


class Turn(Struct):
    role: Role
    content: str | list[InputBlock]

    def messages(self, param: str) -> Iterator[Message]:
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
        else:
            for i, block in enumerate(self.content):
                yield from block.messages(self.role, f"{param}.content[{i}]")


def system_messages(system: str | list[PlainBlock]) -> list[Message]:
    texts = [system] if isinstance(system, str) else [it.plain_text(f"system[{i}]") for i, it in enumerate(system)]
    return [Message("system", text) for text in texts if text and not _is_billing_header(text)]


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.strip()
