"""The llama.cpp adapter: a GGUF file, on this machine, without torch."""

from functools import partial

from msgspec.structs import replace

from tokenway.backends.interface import Backend, EngineSpec
from tokenway.backends.local.child.backend import ChildBackend
from tokenway.backends.local.ggml.footprint import footprint
from tokenway.backends.local.options import LlamaCppOptions, read_options, require_extra
from tokenway.backends.local.sizing import Sizing


def create(spec: EngineSpec) -> Backend:
    options = read_options(spec, LlamaCppOptions, "llama-cpp")
    require_extra("llama-cpp", "llama_cpp", "numpy")
    sizing = Sizing(spec, options, partial(footprint, spec.model, options))
    if spec.launcher:
        return ChildBackend(create, spec, sizing)
    from tokenway.backends.local.backend import LocalBackend
    from tokenway.backends.local.encoder import Encoder
    from tokenway.backends.local.encoder_backend import EmbeddingBackend
    from tokenway.backends.local.model import Model

    def load() -> Model:
        from tokenway.backends.local.ggml.loading import load_model

        return load_model(spec, replace(options, **sizing.overrides))

    def load_encoder() -> Encoder:
        from tokenway.backends.local.ggml.encoder import load_encoder

        return load_encoder(spec, options)

    if spec.embeddings:
        return EmbeddingBackend(load_encoder, spec.vocabulary, sizing=sizing)
    return LocalBackend(load, spec.vocabulary, sizing=sizing)
