"""Hashes that tie an answer to its request. Outputs store them, so they must never change."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

# Schemas, and the arguments of earlier calls. The model reads these objects in the order of their keys.
_ORDERED = frozenset(
    {"parameters", "input_schema", "schema", "json", "guided_json", "arguments", "input", "chat_template_kwargs"}
)


def content_digest(url: str | None, body: dict[str, Any]) -> str:
    """A hash of what a line asks, however it is spaced, escaped or ordered."""
    return _hash(json.dumps([url, body], sort_keys=True, separators=(",", ":")))


def order_digest(body: dict[str, Any]) -> str | None:
    """A hash of the objects whose order changes the answer, or None if there are none."""
    objects = list(_ordered_objects(body))
    return _hash(json.dumps(objects, separators=(",", ":"))) if objects else None


def _ordered_objects(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, value in sorted(fields.items()):
        if name in _ORDERED and isinstance(value, dict):
            yield value
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from _ordered_objects(item)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
