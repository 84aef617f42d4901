"""Refuses the shapes of image that a remote engine could die of."""

import io

import PIL.Image

from tokenway.backends.interface import TokenRequest
from tokenway.backends.remote.errors import unsupported

MANY_IMAGES = 1_000  # declared for an engine that has no limit of its own, or a higher one
# Some processors take a side of 1 or 3 for the channels, and vLLM's worker raises if features and placeholders differ.
MIN_SIDE = 4
# Beyond this, scaling can leave a tile no pixel, which llama.cpp's cropping asserts on. It is Qwen-VL's limit too.
MAX_ASPECT_RATIO = 200


def check_images(request: TokenRequest, most: int) -> None:
    if len(request.images) > most:
        raise unsupported("images", f"this model's engine takes at most {most} in one prompt")
    for number, image in enumerate(request.images, 1):
        with PIL.Image.open(io.BytesIO(image.data), formats=("PNG", "JPEG")) as header:
            width, height = header.size
        if min(width, height) < max(MIN_SIDE, max(width, height) / MAX_ASPECT_RATIO):
            rule = f"sides of at least {MIN_SIDE} pixels, in a ratio of at most {MAX_ASPECT_RATIO} to 1"
            raise unsupported("images", f"image {number} is {width}x{height}, and this model's engine needs {rule}")
