"""The series of one model, key, checkpoint or replica, looked up once.

They start at zero as soon as their owner is known: Prometheus cannot see the step that creates a counter.
"""

import warnings
from typing import get_args

from tokenway.gateway.edge.telemetry.instruments import Instruments
from tokenway.gateway.edge.telemetry.record import Outcome
from tokenway.gateway.fleet import ReplicaStatus


class ModelSeries:
    def __init__(self, of: Instruments, model: str) -> None:
        self.up = of.model_up.labels(model)
        self.running = of.running.labels(model)
        self.queued = of.queued.labels(model)
        self.first_token = of.first_token.labels(model)
        self.pace = of.pace.labels(model)
        self.queue_wait = of.queue_wait.labels(model)
        self.routed = {True: of.routed.labels(model, "hit"), False: of.routed.labels(model, "miss")}
        self.retries = of.retries.labels(model)
        self.failovers = of.failovers.labels(model)
        self.ejections = of.ejections.labels(model)
        for stage in ("waiting", "generating"):
            of.cancellations.labels(model, stage)
        of.refusals.labels(model, "overloaded")
        for reason in ("no_healthy_replica", "engine_failed", "internal"):
            of.errors.labels(model, reason)


class RouteSeries:
    def __init__(self, of: Instruments, model: str, route: str) -> None:
        self.requests = {outcome: of.requests.labels(model, route, outcome) for outcome in get_args(Outcome)}
        self.duration = of.duration.labels(model, route)


class KeySeries:
    def __init__(self, of: Instruments, model: str, key: str) -> None:
        self.prompt = of.prompt_tokens.labels(model, key)
        self.cached = of.cached_tokens.labels(model, key)
        self.completion = of.completion_tokens.labels(model, key)
        self.unfinished_prompt = of.unfinished_tokens.labels(model, key, "prompt")
        self.unfinished_completion = of.unfinished_tokens.labels(model, key, "completion")


class CheckpointSeries:
    def __init__(self, of: Instruments, model: str, checkpoint: str) -> None:
        self.requests = {it: of.checkpoint_requests.labels(model, checkpoint, it) for it in get_args(Outcome)}
        self.failures = of.checkpoint_failures.labels(model, checkpoint)
        self.first_token = of.checkpoint_first_token.labels(model, checkpoint)
        self.pace = of.checkpoint_pace.labels(model, checkpoint)


class ReplicaSeries:
    def __init__(self, of: Instruments, model: str, replica: str) -> None:
        self.requests = of.replica_requests.labels(model, replica)
        self.failures = of.replica_failures.labels(model, replica)
        self.first_token = of.replica_first_token.labels(model, replica)
        self.pace = of.replica_pace.labels(model, replica)
        self.checkpoint: CheckpointSeries | None = None
        gauges = (of.replica_up, of.replica_draining, of.replica_tier, of.replica_running, of.replica_capacity)
        self._gauges = [gauge.labels(model, replica) for gauge in gauges]
        self._labels = model, replica
        self._families = (*gauges, of.replica_requests, of.replica_failures, of.replica_first_token, of.replica_pace)

    def show(self, status: ReplicaStatus, running: int) -> None:
        figures = status.healthy, status.state in ("draining", "drained"), status.tier, running, status.capacity
        for gauge, figure in zip(self._gauges, figures, strict=True):
            gauge.set(figure)

    def remove(self) -> None:
        """A worker's file keeps its series, and there a capacity of 0 keeps them off the page."""
        for gauge in self._gauges:
            gauge.set(0)
        with warnings.catch_warnings(action="ignore"):  # the client warns of just that
            for family in self._families:
                family.remove(*self._labels)
