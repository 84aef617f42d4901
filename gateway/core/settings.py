"""A model's part of the config file. docs/config.md gives the meaning of each key."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenway.gateway.fleet import FleetSettings, ReplicaSettings
from tokenway.gateway.schema import SamplingChoices
from tokenway.gateway.text.formats.families import CALL_FORMATS, REASONING_FORMATS
from tokenway.gateway.text.formats.syntax import CallSyntax, ReasoningFormat

Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class Defaults(SamplingChoices, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Name
    source: Name | None = None
    aliases: tuple[Name, ...] = ()
    tokenizer: Name | None = None
    template: Name | None = None
    parse_control_tokens: bool = False
    tool_format: str | CallSyntax | None = None
    reasoning_format: str | ReasoningFormat | None = None
    reasoning: bool = True
    embeddings: bool | None = None
    rollouts: bool = False
    shared_cache: bool = False
    image_hosts: tuple[Name, ...] = ()
    defaults: Defaults | Literal["model"] = Defaults()
    replicas: tuple[ReplicaSettings, ...] = ()
    fleet: FleetSettings = FleetSettings()

    def __post_init__(self) -> None:
        for key, known in ("tool_format", CALL_FORMATS), ("reasoning_format", REASONING_FORMATS):
            if isinstance(name := getattr(self, key), str) and name not in known:
                raise ValueError(f"`{key}` must be a mapping, or one of {', '.join(sorted(known))}")

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def is_remote(self) -> bool:
        """Whether all its engines run elsewhere."""
        return bool(self.replicas) and all(replica.url for replica in self.replicas)

    def with_endless_queue(self) -> "ModelSettings":
        """For a process whose only client bounds itself. A refusal would only waste the work that had begun."""
        queue = replace(self.fleet.queue, size=sys.maxsize, timeout=86_400)
        return replace(self, fleet=replace(self.fleet, queue=queue))
