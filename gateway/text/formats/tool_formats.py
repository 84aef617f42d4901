"""How each family of models writes a tool call."""

import re
from base64 import b32encode
from hashlib import sha256
from secrets import token_hex

from msgspec import Struct


class ToolFormat(Struct, frozen=True, kw_only=True):
    """After `opener` come one or more `{"name": ..., "arguments": {...}}` objects, perhaps in a list."""

    signature: re.Pattern[str]  # found in the source of this family's templates, and of no other's
    opener: str
    closer: str | None = None
    bare: bool = False  # at the start of the answer, a call needs no opener
    arguments_marker: str | None = None  # a call may also be its name, this marker and its arguments
    id_marker: str | None = None  # in that form, the model's own id may follow the name
    id_length: int | None = None  # the template takes only ids of this many letters and digits

    def new_id(self) -> str:
        return self.prompt_id(f"call_{token_hex(12)}")

    def prompt_id(self, id: str) -> str:
        """An id that the template accepts. Always the same one, so that a call and its result stay paired."""
        if self.id_length is None or (len(id) == self.id_length and id.isascii() and id.isalnum()):
            return id
        return b32encode(sha256(id.encode()).digest()).decode()[: self.id_length]


TOOL_FORMATS: dict[str, ToolFormat] = {
    # Qwen3-Coder, GLM and others put XML inside the same tags, so the signature asks for the JSON too.
    "hermes": ToolFormat(
        signature=re.compile(r'<tool_call>(?:\\n|\s)*\{\\?"name\\?"|<tool_call>\s*"\s*\}\}\s*\{\{-?\s*.\{"name"'),
        opener="<tool_call>",
        closer="</tool_call>",
    ),
    "llama3": ToolFormat(
        signature=re.compile(r'\{"name": function name, "parameters":'),
        opener="<|python_tag|>",
        bare=True,
    ),
    "mistral": ToolFormat(
        signature=re.compile(r"\[TOOL_CALLS\]"),
        opener="[TOOL_CALLS]",
        arguments_marker="[ARGS]",
        id_marker="[CALL_ID]",
        id_length=9,
    ),
}


def detect_tool_format(template_source: str) -> ToolFormat | None:
    """None where the template ignores tools, or writes calls in a way that is not in the table."""
    return next((format for format in TOOL_FORMATS.values() if format.signature.search(template_source)), None)
