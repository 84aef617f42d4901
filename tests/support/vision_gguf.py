"""The test model that sees, converted for llama.cpp."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.engines import CONVERTER, converter, model_folder
from tests.support.tools import cached, run
from tests.support.vision import VISION_MODEL

FILES = "SmolVLM-256M-Instruct-f32.gguf", "mmproj-SmolVLM-256M-Instruct-f32.gguf"


def vision_gguf() -> tuple[Path, Path]:
    """The language model and its image projector, side by side in one folder.

    Pictures are scaled to one tile and not to sixteen, which would take minutes to encode.
    """

    def build(folder: Path) -> None:
        folder.mkdir()
        with TemporaryDirectory() as source:
            for file in model_folder(VISION_MODEL).iterdir():
                if file.name == "preprocessor_config.json":
                    settings = json.loads(file.read_text()) | {"size": {"longest_edge": 512}}
                    Path(source, file.name).write_text(json.dumps(settings))
                else:
                    Path(source, file.name).symlink_to(file)
            convert = [sys.executable, converter(), source, "--outtype", "f32", "--model-name", "SmolVLM"]
            run(*convert, "--outfile", folder / FILES[0])
            run(*convert, "--outfile", folder / FILES[1], "--mmproj")

    folder = cached("SmolVLM-one-tile-gguf", CONVERTER, build)
    return folder / FILES[0], folder / FILES[1]
