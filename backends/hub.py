"""Which version of a Hub model an engine is to load."""

from contextlib import suppress
from pathlib import Path


def cached_commit(source: str) -> str | None:
    """The commit whose tokenizer and template the gateway has read. The Hub may have a newer one, with other weights.

    It is None for a folder, and for a model that has not been fetched.
    """
    if Path(source).expanduser().exists():
        return None
    from huggingface_hub import constants

    with suppress(OSError, ValueError):
        return Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "refs", "main").read_text().strip()
    return None
