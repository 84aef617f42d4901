"""Checks an image file, and gives it the one form that every engine reads alike."""

from hashlib import sha256
from io import BytesIO
from threading import Lock

import PIL.Image
from cachetools import LRUCache
from PIL import ExifTags, ImageOps

from tokenway.backends import Image
from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.limits import MAX_IMAGE_PIXELS

CACHE_BYTES = 32 * 2**20  # a conversation sends its images again on every turn
PIL.Image.init()
# Pillow would run another program for the first, and the others can hold a larger image than they declare.
_FORMATS = [name for name in PIL.Image.ID if name not in ("EPS", "WMF", "ICO", "ICNS", "BLP", "IPTC")]
_CACHE: LRUCache[bytes, tuple[Image, int]] = LRUCache(CACHE_BYTES, lambda entry: len(entry[0].data) + 500)
_CACHE_LOCK = Lock()


def normalize(data: bytes, param: str, pixels_left: int) -> tuple[Image | None, int]:
    """The image, not yet placed in a prompt, and its pixels. It is not decoded if they are too many."""
    key = sha256(data).digest()
    with _CACHE_LOCK:
        known = _CACHE.get(key)
    if known and known[1] <= pixels_left:
        return known
    try:
        with PIL.Image.open(BytesIO(data), formats=_FORMATS) as picture:
            if (pixels := picture.width * picture.height) > MAX_IMAGE_PIXELS:
                raise _too_large(param)
            if pixels > pixels_left:
                return None, pixels
            plain = data if _is_plain(picture) else _as_png(ImageOps.exif_transpose(picture))
    except InvalidRequestError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_large(param) from None
    except PIL.UnidentifiedImageError:
        raise bad_field(param, "it is not an image in a known format: try PNG or JPEG", code="invalid_image") from None
    except Exception as error:  # each of Pillow's readers fails in its own way
        raise bad_field(param, f"the image is damaged: {error!s:.200}", code="invalid_image") from None
    entry = Image(data=plain, digest=sha256(plain).digest(), start=0, end=0), pixels
    if len(plain) < CACHE_BYTES // 4:
        with _CACHE_LOCK:
            _CACHE[key] = entry
    return entry


def _is_plain(picture: PIL.Image.Image) -> bool:
    picture.load()
    is_upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    is_simple = picture.mode == "RGB" and not picture.has_transparency_data and not getattr(picture, "is_animated", 0)
    return picture.format in ("PNG", "JPEG") and is_simple and is_upright


def _as_png(picture: PIL.Image.Image) -> bytes:
    if picture.mode.startswith("I;16"):  # converting would clip, and not scale
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    picture.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _too_large(param: str) -> InvalidRequestError:
    return bad_field(param, f"the image has more than {MAX_IMAGE_PIXELS} pixels", code="invalid_image")
