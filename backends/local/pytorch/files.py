"""The small files beside a model's weights, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file


def find_file(source: str, name: str) -> str | None:
    path: str | None = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return path


def read_settings(source: str, name: str) -> Any:
    """A JSON file, or None if the model has no such file."""
    path = find_file(source, name)
    return json.loads(Path(path).read_text(encoding="utf-8-sig")) if path else None
