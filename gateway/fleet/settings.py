"""The fleet's part of the config file: a replica, and one section for each thing that a pool does."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta, Struct

_DAY = 86_400  # an upper bound on every time, which also keeps out infinity


class ReplicaSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    backend: Annotated[str, Meta(min_length=1, description="The adapter's name, such as `vllm` or `llama-server`.")]
    url: Annotated[str | None, Meta(description="Where a remote engine listens.")] = None
    name: Annotated[
        Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")] | None,
        Meta(description="Its name in logs and metrics. By default, the backend and a hash of the URL."),
    ] = None
    source: Annotated[str | None, Meta(description="Weights for an in-process engine, if not the model's own.")] = None
    served_name: Annotated[str | None, Meta(description="The model's or LoRA adapter's name on the engine.")] = None
    api_key: Annotated[str | None, Meta(description="The key that the engine asks for.")] = None
    ca_file: Annotated[str | None, Meta(description="Certificates to trust for an `https` URL.")] = None
    options: Annotated[dict[str, Any], Meta(description="The adapter's own settings.")] = {}
    weight: Annotated[float, Meta(gt=0, le=1e6, description="Its share of its tier's requests.")] = 1.0
    tier: Annotated[int, Meta(ge=0, description="A higher tier serves only what no lower one can.")] = 0
    max_concurrency: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Sequences that one gateway process runs on it. By default the engine's figure, or 256."),
    ] = None
    discover: Annotated[bool, Meta(description="Make a replica of every address of the URL's host name.")] = False
    checkpoint: Annotated[
        str | None,
        Meta(description="A label for the weights it runs; by default `source`. Answers move only within a label."),
    ] = None

    def __post_init__(self) -> None:
        if self.discover and not urlsplit(self.url or "").hostname:
            raise ValueError("`discover` needs a `url` with a host name")


class TimeoutSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    connect: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds to open a connection to an engine.")] = 5.0
    first_token: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds to wait for the first token.")] = 60.0
    between_tokens: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds to wait for each later token.")] = 30.0
    prefill_rate: Annotated[
        float,
        Meta(gt=0, description="Both waits grow by a second for this many prompt tokens that the replica has to read."),
    ] = 20.0


class HealthSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    interval: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds between probes.")] = 2.0
    timeout: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds that a probe may take.")] = 5.0
    failures: Annotated[int, Meta(ge=1, description="Failed probes, or requests, in a row that eject a replica.")] = 3
    backoff: Annotated[
        float, Meta(gt=0, le=_DAY, description="Seconds that a replica stays out; doubled if it soon fails again.")
    ] = 1.0
    max_backoff: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds at which the doubling stops.")] = 30.0


class DiscoverySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    interval: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds between DNS look-ups.")] = 5.0


class QueueSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    size: Annotated[int, Meta(ge=0, description="Sequences that may wait for a replica, for each model.")] = 1024
    timeout: Annotated[float, Meta(gt=0, le=_DAY, description="Seconds that a sequence may wait.")] = 300.0
    outage_timeout: Annotated[
        float, Meta(ge=0, le=_DAY, description="Seconds that an accepted sequence waits while no replica is up for it.")
    ] = 15.0


class RoutingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefix_affinity: Annotated[
        bool, Meta(description="Keep a conversation on one replica. If false, always take the least loaded.")
    ] = True
    load_factor: Annotated[
        float, Meta(ge=1, description="A replica is overloaded at this multiple of its share, plus `load_slack`.")
    ] = 1.25
    load_slack: Annotated[int, Meta(ge=0, description="Sequences of imbalance that a cached prefix is worth.")] = 4
    spill_over: Annotated[bool, Meta(description="When a tier is full, use the next one instead of queueing.")] = False


class FailoverSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_moves: Annotated[int, Meta(ge=0, description="Times that one sequence may be retried or moved, in all.")] = 10
    max_retries: Annotated[int, Meta(ge=0, description="Times in a row, with fewer than 16 tokens in between.")] = 3
    max_crashes: Annotated[
        int, Meta(ge=1, description="A sequence is given up once this many replicas died on it without a token.")
    ] = 2
    retry_ratio: Annotated[
        float, Meta(ge=0, le=1, description="Retries earned by each sequence, for errors of replicas that stay up.")
    ] = 0.2
    retry_burst: Annotated[int, Meta(ge=0, description="The most such retries that can be saved up.")] = 100
    across_checkpoints: Annotated[
        bool, Meta(description="Let a replica with another `checkpoint` label continue an answer.")
    ] = False


class FleetSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    timeouts: Annotated[TimeoutSettings, Meta(description="When an engine counts as hung.")] = TimeoutSettings()
    health: Annotated[HealthSettings, Meta(description="Probes, ejection and return.")] = HealthSettings()
    discovery: Annotated[DiscoverySettings, Meta(description="Following DNS names.")] = DiscoverySettings()
    queue: Annotated[QueueSettings, Meta(description="Waiting for a replica.")] = QueueSettings()
    routing: Annotated[RoutingSettings, Meta(description="Choosing a replica.")] = RoutingSettings()
    failover: Annotated[FailoverSettings, Meta(description="Retries, and moving an answer.")] = FailoverSettings()
