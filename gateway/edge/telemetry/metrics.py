"""Counts what happens. Nothing here runs per token, and no label comes from a client."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import cache, partial

from tokenway.gateway.core import ServedModel
from tokenway.gateway.edge.telemetry.instruments import WAITS, Instruments
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.edge.telemetry.series import KeySeries, ModelSeries, ReplicaSeries, RouteSeries
from tokenway.gateway.fleet import Observer

SAMPLE_SECONDS = 0.2
GONE = -1  # as `model_up`, it keeps a model that a reload removed off the page
_REASONS = {408: "body_timeout", 500: "internal"}  # for errors without a code


class Metrics(Observer):
    def __init__(self, models: Callable[[], Iterable[ServedModel]]) -> None:
        self._models = models
        self._instruments = of = Instruments()
        self.registry = of.registry
        self._model = cache(partial(ModelSeries, of))
        self._route = cache(partial(RouteSeries, of))
        self._key = cache(partial(KeySeries, of))
        self._replicas: dict[tuple[str, str], ReplicaSeries] = {}
        self._shown_models: set[str] = set()
        self._cpu_seconds = 0.0
        self._reloads = {True: of.reloads.labels("ok"), False: of.reloads.labels("rejected")}
        of.config_valid.set(1)
        of.workers.set(1)

    def finished(self, record: Record) -> None:
        model, outcome, usage = record.model or "", record.outcome, record.usage
        route = self._route(model, record.route)
        route.requests[outcome].inc()
        if record.model:
            self._time(record, self._model(model))
        if outcome == "ok":
            route.duration.observe(record.ended - record.started)
        elif outcome == "cancelled":
            self._instruments.cancellations.labels(model, "generating" if record.first_token else "waiting").inc()
        else:
            counter = self._instruments.refusals if outcome == "refused" else self._instruments.errors
            counter.labels(model, record.code or _REASONS.get(record.status, "invalid_request")).inc()
        if record.adjustments and outcome != "refused":
            for kind in {each.kind for each in record.adjustments}:
                self._instruments.adjustments.labels(model, kind).inc()
        if usage.prompt_tokens:
            tokens = self._key(model, record.key)
            if outcome == "ok":
                tokens.prompt.inc(usage.prompt_tokens)
                tokens.cached.inc(usage.cached_tokens)
                tokens.completion.inc(usage.completion_tokens)
            else:
                tokens.unfinished_prompt.inc(usage.prompt_tokens)
                tokens.unfinished_completion.inc(usage.completion_tokens)

    def _replica(self, model: str, name: str) -> ReplicaSeries:
        if (series := self._replicas.get((model, name))) is None:
            series = self._replicas[model, name] = ReplicaSeries(self._instruments, model, name)
        return series

    def _time(self, record: Record, series: ModelSeries) -> None:
        placement = record.placement
        if (
            placement.replica or placement.queue_seconds > WAITS[0]
        ):  # one that was refused at once would flatter the queue
            series.queue_wait.observe(placement.queue_seconds)
        if record.first_token is None:
            return
        first_token = record.first_token - record.started
        series.first_token.observe(first_token)
        choices = len(record.finishes)
        if record.outcome != "ok" or not choices:
            return
        is_one = choices == 1 and not placement.failovers  # only an answer from one replica says anything about it
        replica = self._replicas.get((record.model or "", placement.replica or "")) if is_one else None
        if replica:
            replica.first_token.observe(first_token - placement.queue_seconds)
        if (gaps := record.usage.completion_tokens / choices - 1) > 0:
            pace = (record.ended - record.first_token) / gaps
            series.pace.observe(pace)
            if replica:
                replica.pace.observe(pace)

    def routed(self, model: str, replica: str, prefix_hit: bool) -> None:
        self._model(model).routed[prefix_hit].inc()
        self._replica(model, replica).requests.inc()

    def retried(self, model: str, replica: str) -> None:
        self._model(model).retries.inc()
        self._replica(model, replica).failures.inc()

    def failed_over(self, model: str, replica: str) -> None:
        self._model(model).failovers.inc()
        self._replica(model, replica).failures.inc()

    def ejected(self, model: str, replica: str) -> None:
        self._model(model).ejections.inc()

    def reloaded(self, *, accepted: bool) -> None:
        self._reloads[accepted].inc()
        self._instruments.config_valid.set(accepted)

    async def keep_sampling(self) -> None:
        """A scrape reaches one worker, so each keeps its own gauges fresh."""
        while True:
            self.sample()
            due = time.monotonic() + SAMPLE_SECONDS
            await asyncio.sleep(SAMPLE_SECONDS)
            self._instruments.lag.observe(max(0.0, time.monotonic() - due))

    def sample(self) -> None:
        fleets = {model.name: model.fleet for model in self._models()}
        replicas = {(name, status.name): status for name, fleet in fleets.items() for status in fleet.status()}
        for name in self._shown_models | fleets.keys():
            series, fleet = self._model(name), fleets.get(name)
            series.up.set(fleet.ready if fleet else GONE)
            series.running.set(sum(status.running for status in fleet.status()) if fleet else 0)
            series.queued.set(fleet.queued if fleet else 0)
        for labels in self._replicas.keys() - replicas.keys():
            self._replicas.pop(labels).remove()
        for labels, status in replicas.items():
            self._replica(*labels).show(status)
        self._shown_models = set(fleets)
        counted, self._cpu_seconds = self._cpu_seconds, time.process_time()
        self._instruments.cpu.inc(self._cpu_seconds - counted)
