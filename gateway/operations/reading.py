"""Reads a body's conversation together with its images."""

from collections.abc import Callable
from typing import TypeVar, cast

from msgspec.structs import replace

from tokenway.gateway.core import Caller, ServedModel
from tokenway.gateway.core.images import with_notes
from tokenway.gateway.dialects.shared.images import gathering_images
from tokenway.gateway.schema import Chat, Images, Request

T = TypeVar("T")


async def read_input(read: Callable[[], T], model: ServedModel, caller: Caller) -> tuple[T, Images]:
    """`read` gives a request, a chat or a raw prompt."""
    if not model.max_images:
        return await caller.compute(read), {}
    with gathering_images() as sources:
        value = await caller.compute(read)
    if not sources:
        return value, {}
    from tokenway.gateway.core.images.loading import load_images

    images = await load_images(sources, model, caller)
    return _noted(value, images) if len(images) < len(sources) else value, images


def _noted(value: T, images: Images) -> T:
    if isinstance(value, Request):
        return replace(value, input=_noted(value.input, images))
    return cast(T, with_notes(value, images)) if isinstance(value, Chat) else value
