"""Settles which of a request's images the model is shown, and gets their bytes."""

import binascii
from base64 import b64decode
from collections.abc import Sequence

from tokenway.backends import Image
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_PIXELS
from tokenway.gateway.schema import Images, ImageSource

_TOO_MANY_PIXELS = f"the images have more than {MAX_REQUEST_PIXELS} pixels in all"


async def load_images(sources: Sequence[ImageSource], model: ServedModel, caller: Caller) -> Images:
    """Some in history may be left out, the oldest first: an agent's conversation must not end for what it once saw."""
    from tokenway.gateway.core.images.decoding import normalize  # Pillow and aiohttp would slow every start
    from tokenway.gateway.core.images.fetching import fetch, is_listed

    most, hosts = min(MAX_IMAGES, model.max_images), model.settings.image_hosts
    images: dict[int, Image] = {}
    pixels_left, bytes_left = MAX_REQUEST_PIXELS, MAX_IMAGE_BYTES
    for number, source in reversed(list(enumerate(sources))):
        is_remote = source.url[:8].lower().startswith(("http:", "https:"))
        if is_remote and not is_listed(source.url, hosts):
            _leave_out(source, "this server fetches no image from that host: send it as a data URL")
        elif len(images) >= most:
            _leave_out(source, f"this model takes at most {most} images in a request")
        elif pixels_left < 0:
            _leave_out(source, _TOO_MANY_PIXELS)
        else:
            data = await (fetch(source, hosts, bytes_left) if is_remote else caller.compute(_unpack, source))
            if (bytes_left := bytes_left - len(data)) < 0:
                raise bad_field(source.param, f"the images have more than {MAX_IMAGE_BYTES} bytes in all")
            image, pixels = await caller.offload(normalize, data, source.param, pixels_left)
            pixels_left -= pixels
            if image:
                images[number] = image
            else:
                _leave_out(source, _TOO_MANY_PIXELS)
    return images


def _leave_out(source: ImageSource, cause: str) -> None:
    if source.essential:
        raise bad_field(source.param, cause, code="unsupported")
    adjust(source.param, "media", cause)


def _unpack(source: ImageSource) -> bytes:
    """A data URL, or bare base64. The file itself says what its format is."""
    encoded = source.url.partition(",")[2] if source.url[:5].lower() == "data:" else source.url
    try:
        return b64decode("".join(encoded.split()) + "==")
    except (binascii.Error, ValueError):
        raise bad_field(source.param, "the image is neither a data URL nor base64", code="invalid_image") from None
