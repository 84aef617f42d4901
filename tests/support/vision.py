"""The test model that sees, and pictures to show it."""

import base64
import io
import json
import shutil
from functools import cache
from hashlib import sha256

import PIL.Image
import PIL.ImageDraw

from tests.support.engines import model_folder
from tests.support.tools import cached
from tokenway.backends import Image

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the circle?"


@cache
def vision_folder():
    """With image splitting off, so that a picture is 64 tokens and not over a thousand."""

    def build(folder):
        shutil.copytree(model_folder(VISION_MODEL), folder, ignore=shutil.ignore_patterns("onnx", ".*"))
        settings = json.loads((file := folder / "preprocessor_config.json").read_text())
        file.write_text(json.dumps({**settings, "do_image_splitting": False}))

    return cached("SmolVLM-unsplit", VISION_MODEL, build)


def saved(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def circle(colour, format="PNG", size=(256, 256)):
    picture = PIL.Image.new("RGB", size, "white")
    PIL.ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, fill=colour)
    return saved(picture, format)


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_at(start, data, length=1):
    return Image(data=data, digest=sha256(data).digest(), start=start, end=start + length)
