"""Input items, among them the output items of earlier replies."""

from typing import Any, Literal

from msgspec import Struct

from tokenway.gateway.dialects.responses.tools import qualified
from tokenway.gateway.dialects.shared.conversation import Part
from tokenway.gateway.dialects.shared.decoding import call_arguments, not_text
from tokenway.gateway.dialects.shared.turns import required
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Message, ToolCall

_TEXT_PARTS = frozenset({"input_text", "output_text", "reasoning_text", "summary_text", "text"})
_KNOWN = "send message, reasoning, function_call and function_call_output items"


class InputItem(Struct):
    """Hosted tools' items have objects in some of these fields, and must decode to be refused by name."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[Part] | dict[str, Any] | None = None

    def message(self, param: str) -> Message:
        match self.type or ("item_reference" if self.id and not self.role else "message"):
            case "message":
                role = required(self.role, f"{param}.role")
                return Message("system" if role == "developer" else role, _text(self.content, f"{param}.content"))
            case "reasoning":
                field, parts = ("content", self.content) if self.content else ("summary", self.summary or "")
                return Message("assistant", reasoning=_text(parts, f"{param}.{field}"))
            case "function_call":
                return Message("assistant", tool_calls=[self._call(param)])
            case "function_call_output":
                call_id = required(self.call_id, f"{param}.call_id")
                return Message("tool", _text(self.output, f"{param}.output"), tool_call_id=call_id)
            case "item_reference":
                cause = "item_reference is not supported: nothing is stored, so send the item itself (`store: false`)"
                raise bad_field(param, cause, code="unsupported")
        raise bad_field(f"{param}.type", f"{self.type!r:.60} is not supported: {_KNOWN}", code="unsupported")

    def _call(self, param: str) -> ToolCall:
        if not isinstance(self.arguments, str):
            raise bad_field(f"{param}.arguments", "must be a JSON object, as text")
        return ToolCall(
            qualified(self.namespace, required(self.name, f"{param}.name")),
            call_arguments(self.arguments, f"{param}.arguments"),
            required(self.call_id, f"{param}.call_id"),
        )


def _text(content: str | list[Part] | dict[str, Any] | None, param: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad_field(param, "must be a string or a list of parts")
    return "\n".join(_part_text(part, f"{param}[{i}]") for i, part in enumerate(content))


def _part_text(part: Part, param: str) -> str:
    if part.type == "refusal":
        return required(part.refusal, f"{param}.refusal")
    if part.type not in _TEXT_PARTS:
        raise not_text(param, part.type)
    return required(part.text, f"{param}.text")
