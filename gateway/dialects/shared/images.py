"""The images of a request, gathered while its messages are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tokenway.gateway.adjustments import adjust
from tokenway.gateway.dialects.shared.history import media_note
from tokenway.gateway.image_marks import image_mark
from tokenway.gateway.schema import ImageSource

_GATHERED: ContextVar[list[ImageSource] | None] = ContextVar("images", default=None)


@contextmanager
def gathering_images() -> Iterator[list[ImageSource]]:
    """For a model that sees. Outside this block, an image becomes a note or is refused."""
    token = _GATHERED.set(sources := list[ImageSource]())
    try:
        yield sources
    finally:
        _GATHERED.reset(token)


def image_text(part_type: str, url: str | None, param: str, *, essential: bool, detail: str | None = None) -> str:
    """What stands for a part that is not text. It has a `url` if it is an image."""
    if url is None or (sources := _GATHERED.get()) is None:
        return media_note(part_type, param, essential=essential, sees=_GATHERED.get() is not None)
    if detail == "low":
        adjust(f"{param}.detail", "media", "the model sees every image at its own resolution")
    sources.append(ImageSource(url, param, essential))
    return image_mark(len(sources) - 1)
