"""An output item's id names its response, so that a stored item can be found without an index."""

import re

RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9]+")


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}{response_id.removeprefix('resp')}{index}"


def response_of(item_id: str) -> str | None:
    parts = _ITEM_ID.fullmatch(item_id)
    return f"resp_{parts[1]}" if parts else None
