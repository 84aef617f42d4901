"""How much memory llama.cpp takes for a model. This is known without importing it."""

from importlib.util import find_spec
from pathlib import Path

from tokenway.backends.interface import MemoryTerms
from tokenway.backends.local.ggml.projector_files import fitting_projectors
from tokenway.backends.local.options import LlamaCppOptions
from tokenway.backends.local.sizing import MOST_CACHE_TOKENS, Footprint, gpus_of
from tokenway.backends.shapes import shape_of_gguf

RUNTIME_BYTES = 200 << 20
PARKED_SHARE = 0.25  # where the budget binds, finished sequences take this much beside the cache, as a part of its size
USUAL_CACHE_TOKENS = 16384


def usual_cache_tokens(context_length: int) -> int:
    """llama.cpp takes the whole cache at once, so by default it stays modest however long the model's context is."""
    return min(max(context_length, USUAL_CACHE_TOKENS), MOST_CACHE_TOKENS)


def footprint(path: str, options: LlamaCppOptions, terms: MemoryTerms) -> Footprint:
    shape = shape_of_gguf(path)
    gpus = gpus_of(terms) if options.gpu_layers and _is_built_for_cuda() else []
    named = [Path(options.mmproj).expanduser()] if options.mmproj else fitting_projectors(Path(path))[:1]
    projector_bytes = sum(file.stat().st_size for file in named if file.is_file())
    per_token = 2 * shape.cache_values  # float16
    return Footprint(
        gpus=gpus,
        runtime=RUNTIME_BYTES,
        weights=shape.file_bytes + projector_bytes,
        per_token=per_token if gpus else int(per_token * (1 + PARKED_SHARE)),
        context_length=shape.context_length,
        usual_cache_tokens=usual_cache_tokens(shape.context_length),
    )


def _is_built_for_cuda() -> bool:
    package = find_spec("llama_cpp")
    return bool(package and package.origin and any(Path(package.origin).parent.glob("lib/*ggml-cuda*")))
