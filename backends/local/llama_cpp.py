"""The llama.cpp adapter: a GGUF file, in this process, without torch."""

from tokenway.backends.interface import Backend, EngineSpec
from tokenway.backends.local.options import LlamaCppOptions, read_options, require_extra


def create(spec: EngineSpec) -> Backend:
    options = read_options(spec, LlamaCppOptions, "llama-cpp")
    require_extra("llama-cpp", "llama_cpp", "numpy")
    from tokenway.backends.local.backend import LocalBackend
    from tokenway.backends.local.encoder import Encoder
    from tokenway.backends.local.encoder_backend import EmbeddingBackend
    from tokenway.backends.local.model import Model

    def load() -> Model:
        from tokenway.backends.local.ggml.loading import load_model

        return load_model(spec, options)

    def load_encoder() -> Encoder:
        from tokenway.backends.local.ggml.encoder import load_encoder

        return load_encoder(spec, options)

    return EmbeddingBackend(load_encoder, spec.vocabulary) if spec.embeddings else LocalBackend(load, spec.vocabulary)
