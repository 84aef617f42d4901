"""Finds the image projector that lies beside a GGUF file."""

import logging
import re
from pathlib import Path

log = logging.getLogger(__name__)

_NOT_THE_NAME = re.compile(r"mmproj|\d{5}-of-\d{5}|(?<![a-z\d])(?:ud|(?:i?q|tq|b?f|fp|mxfp)\d+(?:_[a-z\d]{1,3})*)\b")


def find_projector(model: Path) -> Path | None:
    """One that is named for the model, or one that is named for none in a folder that holds no other model."""
    files = sorted(model.parent.glob("*.gguf"))
    projectors = [file for file in files if "mmproj" in file.name.lower()]
    alone = all(_model_name(file) == _model_name(model) for file in files if file not in projectors)
    fitting = [file for file in projectors if _model_name(file) == _model_name(model)]
    if alone and not fitting:
        fitting = [file for file in projectors if _model_name(file) in ("", "model")]
    if len(fitting) == 1:
        return fitting[0]
    if projectors:
        names = ", ".join(file.name for file in fitting or projectors)
        log.warning(
            "%s will take text only: if its projector is among %s, name it with the option mmproj", model, names
        )
    return None


def _model_name(file: Path) -> str:
    """Without quantization, part number and punctuation."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", file.stem.lower()))
