"""A model's part of the config file. docs/config.md gives the meaning of each key."""

import sys
from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenway.gateway.fleet import FleetSettings, ReplicaSettings
from tokenway.gateway.schema import LogprobsMode, SamplingChoices
from tokenway.gateway.text.formats.families import CALL_FORMATS, REASONING_FORMATS
from tokenway.gateway.text.formats.syntax import CallSyntax, ReasoningFormat

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_RUN_AS_CHILDREN = ("transformers", "llama-cpp", "vllm")


class Defaults(SamplingChoices, frozen=True, kw_only=True):
    """What a model uses where a request is silent."""

    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One entry under `models:`."""

    name: Name
    source: Name | None = None
    aliases: tuple[Name, ...] = ()
    tokenizer: Name | None = None
    template: Name | None = None
    parse_control_tokens: bool = False
    tool_format: str | CallSyntax | None = None
    reasoning_format: str | ReasoningFormat | None = None
    reasoning: bool = True
    end_thought_loops: bool = True
    logprobs_mode: LogprobsMode = "raw_logprobs"
    embeddings: bool | None = None
    prompts: dict[Name, str] = {}
    truncate_inputs: bool = False
    rollouts: bool = False
    budget_weight: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    shared_cache: bool = False
    image_hosts: tuple[Name, ...] = ()
    defaults: Defaults | Literal["model"] = Defaults()
    unload_after: Annotated[float, Meta(ge=0, le=2**31)] | None = None
    scale_from_zero: bool = False
    replicas: tuple[ReplicaSettings, ...] = ()
    fleet: FleetSettings = FleetSettings()

    def __post_init__(self) -> None:
        _check_format_name("tool_format", self.tool_format, CALL_FORMATS)
        _check_format_name("reasoning_format", self.reasoning_format, REASONING_FORMATS)
        if self.unload_after is not None and any(replica.url for replica in self.replicas):
            raise ValueError("`unload_after` is for a model whose engines all run here: see `scale_from_zero`")
        if self.scale_from_zero and not self.is_remote:
            raise ValueError("`scale_from_zero` is for a model whose replicas all have a `url`: see `unload_after`")

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def is_remote(self) -> bool:
        """Whether all its engines run elsewhere."""
        return bool(self.replicas) and all(replica.url for replica in self.replicas)

    @property
    def local_plug_ins(self) -> list[str]:
        """The backends of its replicas that may hold weights in the gateway's own process."""
        return [each.backend for each in self.replicas if not each.url and each.backend not in _RUN_AS_CHILDREN]

    def with_endless_queue(self) -> "ModelSettings":
        """Lifts the bounds on its queue, for a process whose only client bounds itself and would only lose work."""
        queue = replace(self.fleet.queue, size=sys.maxsize, timeout=86_400)
        return replace(self, fleet=replace(self.fleet, queue=queue))


def _check_format_name(field: str, value: object, known: Collection[str]) -> None:
    if isinstance(value, str) and value not in known:
        raise ValueError(f"`{field}` must be a mapping, or one of {', '.join(sorted(known))}")
