"""Every key of the config file."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tokenway.gateway.edge.access import KeySettings
from tokenway.gateway.fleet import FleetSettings, ReplicaSettings
from tokenway.gateway.schema import SamplingChoices

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Period = Annotated[float, Meta(gt=0, le=86_400)]


class ServerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """These are read at start-up only."""

    host: str = "127.0.0.1"
    port: Port = 8000
    metrics_port: Port | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    inspector: bool = True
    cors_origins: tuple[str, ...] = ()
    redis_url: str | None = None
    drain_delay: Seconds = 5.0
    grace_period: Seconds = 120.0
    idle_timeout: Annotated[int, Meta(ge=1)] = 650  # above the 600 s of the most patient load balancers


class ClientSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_body_bytes: Annotated[int, Meta(ge=1024)] = 16 * 2**20
    stall_timeout: Period = 60.0
    keep_alive_interval: Period = 10.0


class LogSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "text"] = "auto"


class Defaults(SamplingChoices, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Name
    source: Name | None = None
    aliases: tuple[Name, ...] = ()
    tokenizer: Name | None = None
    template: Name | None = None
    parse_control_tokens: bool = False
    tool_format: Literal["hermes", "llama3", "mistral"] | None = None
    reasoning: bool = True
    embeddings: bool = False
    defaults: Defaults = Defaults()
    replicas: tuple[ReplicaSettings, ...] = ()
    fleet: FleetSettings = FleetSettings()


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    models: Annotated[tuple[ModelSettings, ...], Meta(min_length=1)]
    keys: tuple[KeySettings, ...] = ()
    server: ServerSettings = ServerSettings()
    clients: ClientSettings = ClientSettings()
    log: LogSettings = LogSettings()

    def __post_init__(self) -> None:
        names = [name for model in self.models for name in (model.name, *model.aliases)]
        _refuse_twins(names, "models: the name or alias")
        _refuse_twins((key.name for key in self.keys), "keys: the name")
        for model in self.models if self.server.workers > 1 else ():
            if not (model.replicas and all(replica.url for replica in model.replicas)):
                raise ValueError(f"server.workers: each would load its own {model.name}. Use remote engines, or 1")
        for i, key in enumerate(self.keys):
            if unknown := set(key.models or ()).difference(names):
                raise ValueError(f"keys[{i}].models: there is no model named {min(unknown)!r}")


def _refuse_twins(names: Iterable[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{what} {name!r} is used twice")
        seen.add(name)
