"""Every metric: its name, its labels, and how the figures of several workers add up."""

from collections.abc import Sequence
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary

# From a cached prompt on a GPU to a long one on a CPU. Alerts and dashboards rely on these bounds.
WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
PACES = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
DURATIONS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)
LAGS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class Instruments:
    """The metrics, in a registry of their own. Each is made from its name, its help text and its labels."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = self._counter
        gauge = self._gauge
        histogram = self._histogram
        summary = self._summary

        self.requests = counter("requests", "Finished requests.", "model", "route", "outcome")
        self.refusals = counter("refusals", "Requests that were turned away.", "model", "reason")
        self.errors = counter("errors", "Requests that the gateway or its engines failed.", "model", "reason")
        self.cancellations = counter("cancellations", "Requests whose client left.", "model", "stage")
        self.adjustments = counter("adjustments", "Requests that were adjusted to be served.", "model", "kind")
        self.interventions = counter("interventions", "Changes to answers that nobody asked for.", "model", "kind")
        self.model_up = gauge("model_up", "1 if every worker has it healthy, or idle.", "livemin", "model")
        self.model_idle = gauge("model_idle", "1 if it has no engine until a request asks.", "livemin", "model")
        self.running = gauge("running_requests", "Sequences on an engine.", "livesum", "model")
        self.queued = gauge("queued_requests", "Sequences that wait for an engine.", "livesum", "model")

        self.duration = histogram("request_duration_seconds", "Of answered requests.", DURATIONS, "model", "route")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival, with the queue.", WAITS, "model")
        self.pace = histogram("time_per_token_seconds", "A request's mean, after its first token.", PACES, "model")
        self.queue_wait = histogram("queue_wait_seconds", "Time spent waiting for a replica.", WAITS, "model")

        self.prompt_tokens = counter("prompt_tokens", "As in the usage of answered requests.", "model", "key")
        self.cached_tokens = counter("cached_tokens", "The prompt tokens that were cached.", "model", "key")
        self.completion_tokens = counter("completion_tokens", "As in the usage of answered requests.", "model", "key")
        self.unfinished_tokens = counter(
            "unfinished_tokens", "Spent on requests that failed or were cancelled.", "model", "key", "kind"
        )

        self.limited = counter("limited_requests", "Requests that got a 429.", "team", "reason")
        self.database_up = gauge("database_up", "0 if a worker cannot reach the database.", "livemin")
        self.unwritten = gauge("usage_unwritten_rows", "Usage that waits for the database.", "livesum")
        self.usage_lost = counter("usage_lost_requests", "Requests whose usage found no room to wait in.")

        self.routed = counter("routed_requests", "Sequences, by whether they went to their prefix.", "model", "prefix")
        self.retries = counter("retries", "Sequences tried again before their first token.", "model")
        self.failovers = counter("failovers", "Sequences taken up again in mid-answer.", "model")
        self.pauses = counter("pauses", "Times that a sequence gave up its slot, to go on later.", "model", "reason")
        self.ejections = counter("ejections", "Times that a worker stopped using a replica.", "model")

        self.loads = counter("model_loads", "Times that a worker had an engine loaded.", "model", "result")
        self.load_time = histogram("model_load_seconds", "Of those that succeeded.", DURATIONS, "model")
        self.unloads = counter("model_unloads", "Times that a worker let go of an engine.", "model", "reason")

        replica = ("model", "replica")
        self.replica_up = gauge("replica_up", "1 if every worker finds it healthy.", "livemin", *replica)
        self.replica_idle = gauge("replica_idle", "1 if it runs only once a request asks.", "livemax", *replica)
        self.replica_wrong = gauge("replica_wrong", "1 if it fails the audit.", "livemax", *replica)
        self.replica_draining = gauge("replica_draining", "1 if no worker gives it new work.", "livemin", *replica)
        self.replica_tier = gauge("replica_tier", "Its tier.", "livemax", *replica)
        self.replica_running = gauge("replica_running_requests", "Sequences on it.", "livesum", *replica)
        self.replica_capacity = gauge("replica_capacity", "Sequences that may be put on it.", "livesum", *replica)
        self.replica_requests = counter("replica_requests", "Sequences first sent to it.", *replica)
        self.replica_failures = counter("replica_failures", "Sequences retried or moved because of it.", *replica)
        self.replica_first_token = summary("replica_time_to_first_token_seconds", "Without the queue.", *replica)
        self.replica_pace = summary("replica_time_per_token_seconds", "After the first token.", *replica)
        self.of_replicas = (
            self.replica_up,
            self.replica_idle,
            self.replica_wrong,
            self.replica_draining,
            self.replica_tier,
            self.replica_running,
            self.replica_capacity,
            self.replica_requests,
            self.replica_failures,
            self.replica_first_token,
            self.replica_pace,
        )

        checkpoint = ("model", "checkpoint")
        self.checkpoint_requests = counter("checkpoint_requests", "Requests that ended on it.", *checkpoint, "outcome")
        self.checkpoint_failures = counter("checkpoint_failures", "Sequences retried or moved off it.", *checkpoint)
        self.checkpoint_first_token = histogram(
            "checkpoint_time_to_first_token_seconds", "Without the queue.", WAITS, *checkpoint
        )
        self.checkpoint_pace = histogram("checkpoint_time_per_token_seconds", "A request's mean.", PACES, *checkpoint)

        self.reloads = counter("config_reloads", "Times that a worker read a changed config.", "result")
        self.config_valid = gauge("config_valid", "0 while the config file is one that was rejected.", "livemin")
        self.workers = gauge("workers", "Serving processes.", "livesum")
        self.lag = histogram("event_loop_lag_seconds", "How late a timer fires.", LAGS)
        self.cpu = counter("cpu_seconds", "CPU time of the serving processes, without their engines'.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tokenway_{name}_total", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, mode: Literal["livesum", "livemin", "livemax"], *labels: str) -> Gauge:
        """`mode` says how the figures of the workers that are alive become one."""
        return Gauge(f"tokenway_{name}", meaning, labels, registry=self.registry, multiprocess_mode=mode)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"tokenway_{name}", meaning, labels, registry=self.registry, buckets=buckets)

    def _summary(self, name: str, meaning: str, *labels: str) -> Summary:
        return Summary(f"tokenway_{name}", meaning, labels, registry=self.registry)
