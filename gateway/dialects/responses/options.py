"""Settings that a request gives and its reply repeats."""

from typing import Any, Literal

from msgspec import Struct

from tokenway.backends import Constraint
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

    def constraint(self) -> Constraint | None:
        if self.format is None or self.format.type == "text":
            return None
        if self.format.type == "json_object":
            return schema_constraint(ANY_OBJECT, "text.format")
        return schema_constraint(required(self.format.schema, "text.format.schema"), "text.format")


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: str | None = None
