"""Keeps llama.cpp's log off the terminal, and its errors at hand: its calls say that they failed, but not why."""

import ctypes
import logging
from collections import deque

import llama_cpp

log = logging.getLogger(__name__)

GGML_LOG_LEVEL_ERROR = 4

errors: deque[str] = deque(maxlen=8)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def record(level: int, text: bytes, _: object) -> None:
    if message := " ".join(text.decode(errors="replace").split()):
        log.debug("%s", message)
        if level == GGML_LOG_LEVEL_ERROR:
            errors.append(message)


def take_cause() -> str:
    """The first error since the last call. Those after it only repeat that something failed."""
    cause = errors[0] if errors else "llama.cpp gave no reason"
    errors.clear()
    return cause


llama_cpp.llama_log_set(record, ctypes.c_void_p(0))
