"""The test model that sees, converted for llama.cpp."""

import sys
from pathlib import Path

from tests.support.engines import CONVERTER, converter, model_folder
from tests.support.tools import cached, run
from tests.support.vision import VISION_MODEL

FILES = "SmolVLM-256M-Instruct-f32.gguf", "mmproj-SmolVLM-256M-Instruct-f32.gguf"


def vision_gguf() -> tuple[Path, Path]:
    """The language model and its image projector, side by side in one folder."""

    def build(folder: Path) -> None:
        folder.mkdir()
        convert = [sys.executable, converter(), model_folder(VISION_MODEL), "--outtype", "f32"]
        run(*convert, "--outfile", folder / FILES[0])
        run(*convert, "--outfile", folder / FILES[1], "--mmproj")

    folder = cached("SmolVLM-gguf", CONVERTER, build)
    return folder / FILES[0], folder / FILES[1]
