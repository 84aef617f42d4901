"""The transformers adapter: a model from the Hub or a folder, on this machine."""

import sys
from functools import partial

from msgspec.structs import replace

from tokenway.backends.interface import Backend, EngineSpec, SetupError
from tokenway.backends.local.child.backend import ChildBackend, RerankingChildBackend
from tokenway.backends.local.options import TransformersOptions, read_options, require_extra
from tokenway.backends.local.pytorch.footprint import footprint
from tokenway.backends.local.sizing import Sizing

DTYPES = ("auto", "float32", "bfloat16", "float16")


def create(spec: EngineSpec) -> Backend:
    options = read_options(spec, TransformersOptions, "transformers")
    if options.dtype not in DTYPES:
        raise SetupError(f"there is no dtype {options.dtype!r}: choose from {', '.join(DTYPES)}")
    if options.device_map and options.device not in ("auto", "cuda"):
        raise SetupError("device_map uses every visible GPU: remove device, and choose with CUDA_VISIBLE_DEVICES")
    require_extra("transformers", "torch", "transformers", "numpy")
    sizing = Sizing(spec, options, partial(footprint, spec, options))
    if spec.launcher:
        return (RerankingChildBackend if spec.rerank else ChildBackend)(create, spec, sizing)
    from tokenway.backends.local.backend import LocalBackend
    from tokenway.backends.local.encoder import Encoder
    from tokenway.backends.local.encoder_backend import EmbeddingBackend, RerankBackend
    from tokenway.backends.local.model import Model

    def load() -> Model:
        from tokenway.backends.local.pytorch.loading import load_model

        return load_model(spec, replace(options, **sizing.overrides))

    def load_encoder() -> Encoder:
        from tokenway.backends.local.pytorch.encoder import load_encoder

        return load_encoder(spec, options)

    if spec.embeddings or spec.rerank:
        return (RerankBackend if spec.rerank else EmbeddingBackend)(load_encoder, spec.vocabulary, _release, sizing)
    return LocalBackend(load, spec.vocabulary, _release, sizing)


def _release() -> None:
    sys.modules["torch"].cuda.empty_cache()
