"""Finds adapters by name. The built-in ones register like anyone's, through the entry point group."""

from importlib.metadata import entry_points

from tokenway.backends.interface import Backend, EngineSpec, SetupError

GROUP = "tokenway.backends"


def backend_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def create_backend(name: str, spec: EngineSpec) -> Backend:
    """Build an adapter. This is quick: the engine is not loaded or reached before `connect`."""
    try:
        create = entry_points(group=GROUP)[name].load()
    except KeyError:
        raise SetupError(f"there is no backend named {name!r}: choose from {', '.join(backend_names())}") from None
    backend: Backend = create(spec)
    if spec.rerank and getattr(type(backend), "rerank", Backend.rerank) is Backend.rerank:
        raise SetupError(
            f"it is a cross-encoder, which {name} cannot run: serve its safetensors with transformers or vllm"
        )
    return backend
