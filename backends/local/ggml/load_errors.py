"""Finds the remedy for what llama.cpp says when it cannot load a file."""

_NEWER = "so serve it with a newer llama-server, or serve the original model with transformers"
_LACKS_WEIGHTS = "it lacks weights that this build of llama.cpp needs, so convert the model again"
_BY_PHRASE = {
    "unknown model architecture": f"this build of llama.cpp does not know its architecture, {_NEWER}",
    "unknown pre-tokenizer": f"this build of llama.cpp does not know its tokenizer, {_NEWER}",
    "invalid ggml type": "this build of llama.cpp does not know its quantization, so choose another, such as Q4_K_M",
    "CLIP cannot be used": "it is the image projector of a model, so name the model's own file",
    "allocate": "it does not fit in memory, so choose a smaller quantization, or fewer gpu_layers",
    "key not found": "it lacks a setting that this build of llama.cpp needs, so convert the model again",
    "missing tensor": _LACKS_WEIGHTS,
    "' not found": _LACKS_WEIGHTS,
    "wrong number of tensors": f"it has weights that this build of llama.cpp does not use, {_NEWER}",
}
_OTHERWISE = "check that it is a whole GGUF file, or the first part"


def explain(cause: str) -> str:
    remedy = next((remedy for phrase, remedy in _BY_PHRASE.items() if phrase in cause), _OTHERWISE)
    return f"{remedy} ({cause})"
