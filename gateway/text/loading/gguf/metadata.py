"""The keys and values at the head of a GGUF file."""

from pathlib import Path
from typing import Any

from tokenway.backends import SetupError
from tokenway.backends.gguf_header import read_header
from tokenway.gateway.errors import ConfigError


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        return read_header(path)
    except SetupError as error:
        raise ConfigError(str(error)) from None
