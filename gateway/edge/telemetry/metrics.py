"""Counts what happens. Nothing here runs per token, and no label comes from a client."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

from tokenway.gateway.core import ServedModel
from tokenway.gateway.edge.telemetry.instruments import WAITS, Instruments
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.edge.telemetry.series import CheckpointSeries, KeySeries, ModelSeries, ReplicaSeries, RouteSeries
from tokenway.gateway.fleet import Fleet, Observer, ReplicaStatus

SAMPLE_SECONDS = 0.2
GONE = -1  # as `model_up`, it keeps a model that a reload removed off the page
_MOST_UNCOUNTED = 32
_REASONS = {408: "body_timeout", 500: "internal"}  # for errors without a code


class Metrics(Observer):
    def __init__(self, models: Callable[[], Iterable[ServedModel]]) -> None:
        self.closing_fleets: list[Fleet] = []  # the catalog has let go of these, and they still have requests
        self._models = models
        self._instruments = of = Instruments()
        self.registry = of.registry
        self._model = cache(partial(ModelSeries, of))
        self._route = cache(partial(RouteSeries, of))
        self._key = cache(partial(KeySeries, of))
        self._checkpoint = cache(partial(CheckpointSeries, of))
        self._replicas: dict[tuple[str, str], ReplicaSeries] = {}
        self._shown_models: set[str] = set()
        self._uncounted: list[Record] = []
        self._cpu_seconds = 0.0
        self._reloads = {True: of.reloads.labels("ok"), False: of.reloads.labels("rejected")}
        of.config_valid.set(1)
        of.workers.set(1)

    def finished(self, record: Record) -> None:
        """Counted by the next sample, with its neighbours: one at a time, the code is never in the CPU's caches."""
        self._uncounted.append(record)
        if len(self._uncounted) >= _MOST_UNCOUNTED:
            self.count_finished()

    def count_finished(self) -> None:
        records, self._uncounted = self._uncounted, []
        for record in records:
            self._count(record)

    def _count(self, record: Record) -> None:
        model, outcome, usage = record.model or "", record.outcome, record.usage
        route = self._route(model, record.route)
        route.requests[outcome].inc()
        checkpoint = self._checkpoint(model, label) if (label := record.placement.checkpoint) else None
        if checkpoint:
            checkpoint.requests[outcome].inc()
        if record.model:
            self._time(record, self._model(model), checkpoint)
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

    def _time(self, record: Record, series: ModelSeries, checkpoint: CheckpointSeries | None) -> None:
        placement = record.placement
        if placement.replica or placement.queue_seconds > WAITS[0]:  # an instant refusal would flatter the queue
            series.queue_wait.observe(placement.queue_seconds)
        if record.first_token is None:
            return
        first_token = record.first_token - record.started
        series.first_token.observe(first_token)
        choices = len(record.finishes)
        if record.outcome != "ok" or not choices:
            return
        is_one = choices == 1 and not placement.failovers  # only an answer from one replica says anything about it
        replica = self._replicas.get((record.model or "", placement.replica or ""))
        makers = [maker for maker in (replica, checkpoint) if maker] if is_one else []
        for maker in makers:
            maker.first_token.observe(first_token - placement.queue_seconds)
        if (gaps := record.usage.completion_tokens / choices - 1) > 0:
            pace = (record.ended - record.first_token) / gaps
            series.pace.observe(pace)
            for maker in makers:
                maker.pace.observe(pace)

    def routed(self, model: str, replica: str, prefix_hit: bool) -> None:
        self._model(model).routed[prefix_hit].inc()
        self._replica(model, replica).requests.inc()

    def retried(self, model: str, replica: str) -> None:
        self._model(model).retries.inc()
        self._blame(self._replica(model, replica))

    def failed_over(self, model: str, replica: str) -> None:
        self._model(model).failovers.inc()
        self._blame(self._replica(model, replica))

    def _blame(self, replica: ReplicaSeries) -> None:
        replica.failures.inc()
        if replica.checkpoint:
            replica.checkpoint.failures.inc()

    def ejected(self, model: str, replica: str) -> None:
        self._model(model).ejections.inc()

    def closing(self, fleet: Fleet) -> None:
        self.closing_fleets.append(fleet)

    def closed(self, fleet: Fleet) -> None:
        self.closing_fleets = [other for other in self.closing_fleets if other is not fleet]

    def reloaded(self, *, accepted: bool) -> None:
        self._reloads[accepted].inc()
        self._instruments.config_valid.set(accepted)

    async def keep_sampling(self) -> None:
        """A scrape reaches one worker, so each keeps its own figures fresh."""
        while True:
            self.sample()
            due = time.monotonic() + SAMPLE_SECONDS
            await asyncio.sleep(SAMPLE_SECONDS)
            self._instruments.lag.observe(max(0.0, time.monotonic() - due))

    def sample(self) -> None:
        self.count_finished()
        serving = {model.name: model.fleet for model in self._models()}
        fleets = [*serving.values(), *self.closing_fleets]
        self._show_models(serving, fleets)
        self._show_replicas(fleets)
        counted, self._cpu_seconds = self._cpu_seconds, time.process_time()
        self._instruments.cpu.inc(self._cpu_seconds - counted)

    def _show_models(self, serving: Mapping[str, Fleet], fleets: Sequence[Fleet]) -> None:
        names = {fleet.model for fleet in fleets}
        for name in self._shown_models | names:
            series, own = self._model(name), [fleet for fleet in fleets if fleet.model == name]
            series.up.set(serving[name].ready if name in serving else GONE)
            series.running.set(sum(status.running for fleet in own for status in fleet.status()))
            series.queued.set(sum(fleet.queued for fleet in own))
        self._shown_models = names

    def _show_replicas(self, fleets: Sequence[Fleet]) -> None:
        """A replica that drains may have a successor of its name. Their loads add up, and the rest is the new one's."""
        namesakes: defaultdict[tuple[str, str], list[ReplicaStatus]] = defaultdict(list)
        for fleet in fleets:
            for status in fleet.status():
                namesakes[fleet.model, status.name].append(status)
        for labels in self._replicas.keys() - namesakes.keys():
            self._replicas.pop(labels).remove()
        for (model, name), statuses in namesakes.items():
            series, newest = self._replica(model, name), statuses[0]
            series.show(newest, running=sum(status.running for status in statuses))
            series.checkpoint = self._checkpoint(model, newest.checkpoint) if newest.checkpoint else None
