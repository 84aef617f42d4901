"""/v1/models."""

from msgspec import Struct

from tokenway.backends import Task


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    root: str  # the model that an alias stands for
    task: Task  # what it is for
    idle: bool  # it has no engine running, so its next request waits for one
    max_model_len: int | None  # null until an engine has been reached
    input_modalities: list[str]
    fingerprint: str  # changes with the model's template, formats, defaults and checkpoints
    owned_by: str = "tokenway"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]
