"""The transformers adapter: any causal language model from the Hub or a folder, in this process."""

import sys

from tokenway.backends.interface import Backend, EngineSpec, SetupError
from tokenway.backends.local.options import TransformersOptions, read_options, require_extra

DTYPES = ("auto", "float32", "bfloat16", "float16")


def create(spec: EngineSpec) -> Backend:
    options = read_options(spec, TransformersOptions, "transformers")
    if options.dtype not in DTYPES:
        raise SetupError(f"there is no dtype {options.dtype!r}: choose from {', '.join(DTYPES)}")
    require_extra("transformers", "torch", "transformers", "numpy")
    from tokenway.backends.local.backend import LocalBackend
    from tokenway.backends.local.model import Model

    def load() -> Model:
        from tokenway.backends.local.pytorch.loading import load_model

        return load_model(spec, options)

    return LocalBackend(load, spec.vocabulary, release=lambda: sys.modules["torch"].cuda.empty_cache())
