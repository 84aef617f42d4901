"""What a model's files say that it is for: generating, embedding or reranking."""

from collections.abc import Callable, Mapping
from math import exp, tanh
from pathlib import Path
from typing import Any

from msgspec import Struct

from tokenway.backends import Task
from tokenway.gateway.text.loading.configs import read_json

PURPOSE_FILES = ["modules.json", "config_sentence_transformers.json"]
ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: 1 / (1 + exp(min(-logit, 700))),
    "Tanh": tanh,
}
_GGUF_POOLINGS: dict[object, Task] = {1: "embed", 2: "embed", 3: "embed", 4: "rerank"}  # mean, first, last, rank


class Purpose(Struct, frozen=True):
    task: Task = "generate"
    activation: str = "Sigmoid"  # the torch class that turns a cross-encoder's logit into its score


class _Module(Struct):
    type: str


class _Config(Struct):
    """Of config.json."""

    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class _Settings(Struct):
    """Of config_sentence_transformers.json."""

    model_type: str | None = None
    activation_fn: str | None = None


def purpose_of_folder(folder: Path) -> Purpose:
    config = read_json(folder / "config.json", _Config)
    settings = read_json(folder / "config_sentence_transformers.json", _Settings)
    modules = read_json(path, list[_Module]) if (path := folder / "modules.json").is_file() else []
    if settings.model_type != "CrossEncoder":
        if len(modules) > 1:  # the network, and what is made of its states
            return Purpose("embed")
        classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        if not classifies or (len(config.id2label or ()) or config.num_labels) != 1:
            return Purpose()
    activation = (
        settings.activation_fn
        or (config.sentence_transformers or {}).get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    return Purpose("rerank", str(activation).rpartition(".")[2]) if activation else Purpose("rerank")


def purpose_of_gguf(metadata: Mapping[str, Any]) -> Purpose:
    architecture = metadata.get("general.architecture")
    has_head = f"{architecture}.classifier.output_labels" in metadata
    return Purpose(
        _GGUF_POOLINGS.get(metadata.get(f"{architecture}.pooling_type"), "rerank" if has_head else "generate")
    )
