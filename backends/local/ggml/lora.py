"""Puts a LoRA adapter, as a GGUF file, on a llama.cpp context."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from tokenway.backends.interface import SetupError
from tokenway.backends.local.ggml.messages import take_cause


def apply_adapter(context: llama_cpp.llama_context_p, source: str) -> None:
    """The adapter is freed with the context's model."""
    if not (path := Path(source).expanduser()).is_file():
        raise SetupError(
            f"{source} is not a file: the option lora takes a GGUF file here, "
            "which llama.cpp's convert_lora_to_gguf.py makes of a PEFT folder"
        )
    adapter = llama_cpp.llama_adapter_lora_init(llama_cpp.llama_get_model(context), os.fsencode(path))
    if not adapter:
        raise SetupError(f"cannot load {source}: check that it is a LoRA adapter of this model ({take_cause()})")
    if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(adapter):
        raise SetupError(f"{source} is an activated LoRA, and only plain ones load: serve it with llama-server")
    adapters, scales = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1.0)
    if llama_cpp.llama_set_adapters_lora(context, adapters, 1, scales):
        raise SetupError(f"cannot apply {source}: check that it is a LoRA adapter of this model ({take_cause()})")
