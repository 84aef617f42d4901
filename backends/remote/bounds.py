"""Reads the bounds that a JSON Schema puts on a number."""

from collections.abc import Mapping
from math import ceil, floor
from typing import Any

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
MAX_INTEGER = 2**63 - 2  # llama-server takes the next one to mean no bound


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def fits_64_bits(value: Any) -> bool:
    return is_number(value) and -(2**63) <= value < 2**63


def lowest_integer(schema: Mapping[str, Any]) -> int:
    """The lowest integer that the schema and the engines admit. The schema's bounds must fit 64 bits."""
    lowest = -MAX_INTEGER
    if "minimum" in schema:
        lowest = max(lowest, ceil(schema["minimum"]))
    if "exclusiveMinimum" in schema:
        lowest = max(lowest, floor(schema["exclusiveMinimum"]) + 1)
    return lowest


def highest_integer(schema: Mapping[str, Any]) -> int:
    """The highest integer that the schema and the engines admit. The schema's bounds must fit 64 bits."""
    highest = MAX_INTEGER
    if "maximum" in schema:
        highest = min(highest, floor(schema["maximum"]))
    if "exclusiveMaximum" in schema:
        highest = min(highest, ceil(schema["exclusiveMaximum"]) - 1)
    return highest
