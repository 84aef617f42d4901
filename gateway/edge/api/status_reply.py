"""What `GET /status` answers. Times are Unix seconds, by the gateway's clock."""

from msgspec import Struct

from tokenway.gateway.access.key_use import KeyUse
from tokenway.gateway.edge.gateway import Reload
from tokenway.gateway.fleet import ReplicaStatus


class Process(Struct, frozen=True, kw_only=True):
    """The process that answered. Each process has its own view of the replicas, and its own counts."""

    host: str
    pid: int
    workers: int
    version: str
    started: int
    shutting_down: bool


class Format(Struct, frozen=True, kw_only=True):
    tool_calls: str | None  # None where the template shows none
    reasoning: str | None


class Abilities(Struct, frozen=True, kw_only=True):
    """What a model can do. Each figure is the most that any of its replicas offers."""

    context_length: int
    max_top_logprobs: int
    prompt_logprobs: bool
    max_images: int
    constraints: list[str]


class ModelStatus(Struct, frozen=True, kw_only=True):
    name: str
    task: str
    format: Format | None  # None without a chat template
    abilities: Abilities | None  # None until a replica has connected
    ready: bool
    idle: bool = False  # it is ready, and its next request waits for an engine to load or come up
    removed: bool  # a reload removed or replaced it, and it is finishing its requests
    running: int
    queued: int
    queue_size: int
    replicas: list[ReplicaStatus]


class StatusReply(Struct, frozen=True, kw_only=True):
    now: int
    process: Process
    last_reload: Reload | None
    models: list[ModelStatus]
    unopened_models: list[str] = []  # these failed at start-up, and are tried again
    keys: list[KeyUse]
