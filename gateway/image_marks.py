"""An image's place in a message's text. As text it survives every joining and moving of turns."""

import re
import secrets
from collections.abc import Iterable

_MARK = f"{secrets.randbits(128):039d}"  # no client can guess it
IMAGE_MARK = re.compile(_MARK + r"(\d+)_")


def image_mark(number: int) -> str:
    return f"{_MARK}{number}_"


def has_image(text: str) -> bool:
    return _MARK in text


def join_parts(parts: Iterable[str], by: str) -> str:
    """`by` stands between texts only. What stands beside an image is for the template to say."""
    joined: list[str] = []
    for part in parts:
        is_apart = joined and not part.startswith(_MARK) and not _ends_with_image(joined[-1])
        joined.append(by + part if is_apart else part)
    return "".join(joined)


def _ends_with_image(text: str) -> bool:
    return (start := text.rfind(_MARK)) >= 0 and IMAGE_MARK.fullmatch(text, start) is not None
