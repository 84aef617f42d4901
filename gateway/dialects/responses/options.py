"""Settings that a request gives and its reply repeats."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, to_builtins

from tokenway.backends import Constraint
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.shared.reasoning import check_reasoning_style
from tokenway.gateway.dialects.shared.settings import ANY_OBJECT, schema_constraint
from tokenway.gateway.dialects.shared.turns import required


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: str | None = None

    def as_repeated(self) -> dict[str, Any]:
        """A reply always names the format, and has every field of a schema's."""
        format = self.format or TextFormat("text")
        unsaid = {"name": "response", "description": None, "strict": False} if format.type == "json_schema" else {}
        return {**to_builtins(self), "format": {**unsaid, **to_builtins(format)}}

    def constraint(self) -> Constraint | None:
        if self.format is None or self.format.type == "text":
            return None
        if self.format.type == "json_object":
            return schema_constraint(ANY_OBJECT, "text.format")
        return schema_constraint(required(self.format.schema, "text.format.schema"), "text.format")


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | UnsetType | None = UNSET  # the earlier name of `summary`
    context: str | UnsetType | None = UNSET
    mode: str | UnsetType | None = UNSET
    experimental: dict[str, Any] | UnsetType | None = UNSET

    def check(self, adjustments: Adjustments) -> None:
        summary = self.summary or self.generate_summary or None
        check_reasoning_style(summary, self.context or None, self.mode or None, adjustments)
        if self.experimental:
            adjustments.add("reasoning.experimental", "effort", "this model has no setting for it")
