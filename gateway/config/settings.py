"""The config file. docs/config.md gives the meaning of each key."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tokenway.gateway.access import IssuerSettings, KeySettings, TeamSettings
from tokenway.gateway.config.sizes import Size, bytes_of
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.fleet.hosting import MemoryBudget
from tokenway.gateway.fleet.settings import Period, Seconds
from tokenway.gateway.storage import StorageSettings

Port = Annotated[int, Meta(ge=0, le=65535)]


class ServerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """These are read at start-up only."""

    host: str = "127.0.0.1"
    port: Port = 8000
    metrics_port: Port | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    inspector: bool = True
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    memory_budget: Size | None = None
    gpu_memory_budget: Size | None = None
    redis_url: str | None = None
    database_url: Annotated[str, Meta(min_length=1)] | None = None
    stored_responses: StorageSettings = StorageSettings()
    drain_delay: Seconds = 5.0
    grace_period: Seconds = 120.0
    idle_timeout: Annotated[int, Meta(ge=1)] = 650  # above the 600 s of the most patient load balancers

    def __post_init__(self) -> None:
        self.engines_budget()

    def engines_budget(self) -> MemoryBudget:
        host = bytes_of(self.memory_budget, "memory_budget")
        each_gpu = bytes_of(self.gpu_memory_budget, "gpu_memory_budget")
        return MemoryBudget(host, each_gpu, self.workers)


class ClientSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_body_bytes: Annotated[int, Meta(ge=1024)] = 16 * 2**20
    max_memory_per_key: Annotated[int, Meta(ge=1024)] = 2**30
    stall_timeout: Period = 60.0
    keep_alive_interval: Period = 10.0
    strict: bool = False


class LogSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "text"] = "auto"


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    models: Annotated[tuple[ModelSettings, ...], Meta(min_length=1)]
    keys: tuple[KeySettings, ...] = ()
    teams: tuple[TeamSettings, ...] = ()
    sign_in: tuple[IssuerSettings, ...] = ()
    server: ServerSettings = ServerSettings()
    clients: ClientSettings = ClientSettings()
    log: LogSettings = LogSettings()

    def __post_init__(self) -> None:
        names = [name for model in self.models for name in model.names]
        _refuse_twins(names, "models: the name or alias")
        _refuse_twins((key.name for key in self.keys), "keys: the name")
        _refuse_twins((team.name for team in self.teams), "teams: the name")
        _refuse_twins((each.name for each in self.sign_in), "sign_in: the name")
        _refuse_twins((each.issuer for each in self.sign_in), "sign_in: the issuer")
        for model in self.models if self.server.workers > 1 else ():
            if plug_ins := model.local_plug_ins:
                cause = f"each would load its own {model.name}, since {plug_ins[0]} runs in the gateway's process"
                raise ValueError(f"server.workers: {cause}. Use 1")
        for section, entries in ("keys", self.keys), ("teams", self.teams):
            for i, entry in enumerate(entries):
                if unknown := set(entry.models or ()).difference(names):
                    raise ValueError(f"{section}[{i}].models: there is no model named {min(unknown)!r}")
                if entry.has_budget and not self.server.database_url:
                    raise ValueError(f"{section}[{i}]: a budget must outlast a restart, so set server.database_url")

    @property
    def asks_for_keys(self) -> bool:
        return bool(self.keys or self.sign_in or self.server.database_url)

    @property
    def count_local_engines(self) -> int:
        """A model that lists no replica has one."""
        return sum(sum(not each.url for each in model.replicas) if model.replicas else 1 for model in self.models)


def _refuse_twins(names: Iterable[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{what} {name!r} is used twice")
        seen.add(name)
