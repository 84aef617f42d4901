"""The fleet's part of the config file. docs/config.md gives the meaning of each key."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(ge=0, le=86_400)]  # the upper bound also keeps out infinity
Period = Annotated[float, Meta(gt=0, le=86_400)]
_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]


class ReplicaSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    backend: Annotated[str, Meta(min_length=1)]
    url: str | None = None
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")] | None = None
    source: str | None = None
    served_name: str | None = None
    api_key: str | None = None
    ca_file: str | None = None
    options: dict[str, Any] = {}
    weight: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    tier: _Count = 0
    max_concurrency: _Positive | None = None
    discover: bool = False
    checkpoint: str | None = None
    drain: bool | Literal["now"] = False

    def __post_init__(self) -> None:
        if self.discover and not urlsplit(self.url or "").hostname:
            raise ValueError("`discover` needs a `url` with a host name")


class TimeoutSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    connect: Period = 5.0
    first_token: Period = 60.0
    between_tokens: Period = 30.0
    prefill_rate: Annotated[float, Meta(gt=0)] | None = None  # prompt tokens for each further second. None learns it


class HealthSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    interval: Period = 2.0
    timeout: Period = 5.0
    failures: _Positive = 3
    backoff: Period = 1.0
    max_backoff: Period = 30.0
    audit_interval: Seconds = 30.0  # 0 turns audits off


class DiscoverySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    interval: Period = 5.0


class QueueSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    size: _Count = 1024
    timeout: Period = 300.0
    outage_timeout: Seconds = 15.0


class RoutingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefix_affinity: bool = True
    load_factor: Annotated[float, Meta(ge=1)] = 1.25
    load_slack: _Count = 4
    spill_over: bool = False


class FailoverSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_moves: _Count = 10
    max_retries: _Count = 3
    max_crashes: _Positive = 2
    retry_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.2
    retry_burst: _Count = 100
    across_checkpoints: bool = False


class FleetSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    timeouts: TimeoutSettings = TimeoutSettings()
    health: HealthSettings = HealthSettings()
    discovery: DiscoverySettings = DiscoverySettings()
    queue: QueueSettings = QueueSettings()
    routing: RoutingSettings = RoutingSettings()
    failover: FailoverSettings = FailoverSettings()
