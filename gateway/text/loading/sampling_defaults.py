"""The sampling settings that a model's publisher recommends, under the names that requests use."""

import math
from collections.abc import Mapping
from typing import Any

_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_GGUF_NAMES = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_p": "top_p",
    "general.sampling.top_k": "top_k",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


def from_generation_config(config: Mapping[str, Any]) -> dict[str, float]:
    defaults = _numbers(config)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, float]:
    defaults = _numbers({name: metadata.get(key) for key, name in _GGUF_NAMES.items()})
    # GGUF holds 32-bit floats, in which the publisher's 0.95 is 0.949999988.
    return {name: value if name == "top_k" else float(f"{value:.6g}") for name, value in defaults.items()}


def _numbers(settings: Mapping[str, Any]) -> dict[str, float]:
    """top_k is an int and the others are floats. A value that cannot be one is left out."""
    numbers: dict[str, float] = {}
    for name in _NAMES:
        value = settings.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        if name != "top_k":
            numbers[name] = float(value)
        elif value == int(value):
            numbers[name] = int(value)
    return numbers
