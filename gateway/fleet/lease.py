"""A slot on one replica after another, for one sequence or one batch to embed or rerank."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tokenway.backends import Backend, Pair, RequestError, UnreachableError
from tokenway.backends.overload import is_overload
from tokenway.gateway.errors import InvalidRequestError, UnavailableError, bad_field
from tokenway.gateway.fleet.admission import unavailable
from tokenway.gateway.fleet.fleet import Fleet
from tokenway.gateway.fleet.health import is_engine_fault
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.quarantine import CrashHistory
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.reporting import log
from tokenway.gateway.fleet.retries import PROGRESS_TOKENS, Failure, RetryState, decide
from tokenway.gateway.fleet.routing import candidates, is_home
from tokenway.gateway.fleet.watchdog import StallError

T = TypeVar("T")
_OVERLOAD_PAUSE = 0.5  # seconds, at most, before an answer that has begun asks its overloaded replicas again


class Placement(Struct, frozen=True):
    """Where work ran, and what it took to get there."""

    replica: str | None = None  # the last one
    queue_seconds: float = 0.0  # the longest wait
    failovers: int = 0
    checkpoint: str = ""  # the `checkpoint_label` of that replica

    @classmethod
    def merged(cls, choices: Sequence["Placement"]) -> "Placement":
        """That of a whole request. It has a checkpoint only if all its choices that were placed share one."""
        if len(choices) == 1:
            return choices[0]
        placed = [choice for choice in choices if choice.replica]
        checkpoints = {choice.checkpoint for choice in placed}
        return cls(
            placed[-1].replica if placed else None,
            max((choice.queue_seconds for choice in choices), default=0.0),
            sum(choice.failovers for choice in choices),
            checkpoints.pop() if len(checkpoints) == 1 else "",
        )


class Lease:
    def __init__(self, fleet: Fleet, tenant: str, prefix_hash: int | None = None) -> None:
        self.placement = Placement()
        self.replica: Replica | None = None  # while it holds a slot
        self.batch_delivered = False  # an engine has got the batch, and has neither failed nor refused it
        self._fleet = fleet
        self._tenant = tenant
        self._prefix_hash = prefix_hash
        self._retries = RetryState()
        self._sent_at = 0.0
        self._was_silent = False
        self._asked: Needs | None = None  # for what was last sent
        self._steps_when_sent = 0
        self._crashes = CrashHistory(fleet.quarantine, tenant)
        self._overloaded: frozenset[Replica] = frozenset()  # these turned it away, and come last
        self._overloaded_since: float | None = None

    async def acquire(self, needs: Needs, *, through_outage: bool = True) -> Replica:
        """The replica that it holds if that will do, or else another, ahead of those who have had none yet."""
        if needs.from_start and self._has_crashed_too_many(needs):
            self._crashes.failed(needs.work)
            raise _kills_engines()
        needs, began = self._with_history(needs), time.monotonic()
        if not (self.replica and self.replica.health.up and needs.met_by(self.replica)):
            self._free_slot()
            try:
                await (self._move(needs, through_outage) if self.placement.replica else self._enter(needs))
            except UnavailableError:
                self._crashes.failed(needs.work)
                raise
            finally:
                self._note_placement(waited=time.monotonic() - began)
        assert self.replica
        self._sent_at, self._was_silent = time.monotonic(), self.replica.watchdog.silent
        self._asked, self._steps_when_sent = needs, self.replica.watchdog.steps
        return self.replica

    def release(self) -> None:
        """The work is over. If a replica has run it and lived, it is not what brought the earlier ones down."""
        replica = self.replica
        if replica and self._asked and replica.health.up and replica.watchdog.steps > self._steps_when_sent:
            self._crashes.ran_safely(self._asked.work)
        self._free_slot()

    async def recover(self, error: Exception, needs: Needs, *, produced: int | None = None) -> None:
        """Give up the replica that raised `error`. Raises ApiError unless work with `needs` may be tried again."""
        fleet, replica = self._fleet, self.replica
        assert replica
        self._free_slot()
        if is_overload(error):
            await self._back_off(replica, needs, produced)
            return
        if isinstance(error, RequestError):
            self._pass_over(replica, error, needs, produced)
            return
        went_down = await replica.health.request_failed(
            error,
            sent_at=self._sent_at,
            again=replica in self._retries.avoided,
            last_standing=not any(other.health.up for other in fleet.replicas if other is not replica),
        )
        repeatable = isinstance(error, StallError) or not is_engine_fault(error)
        failure = Failure(
            replica=replica, produced=produced, went_down=went_down, was_silent=self._was_silent, repeatable=repeatable
        )
        self._retries = self._retries.after(failure)
        could_be_cause = not (self._was_silent or isinstance(error, UnreachableError))
        if went_down and could_be_cause and (produced or 0) < PROGRESS_TOKENS:
            self._crashes.add(self._sent_at)
        if refusal := self._refusal(failure, needs):
            log.warning("a request is given up after %s failed it: %s", replica.label, refusal)
            self._crashes.failed(needs.work)
            raise refusal from error
        if is_engine_fault(error):
            (fleet.observer.retried if produced is None else fleet.observer.failed_over)(fleet.model, replica.name)

    def forgive_refusals(self) -> bool:
        """The constraint is about to change. False if no replica had refused the last one."""
        refused = self._retries.barred - self._retries.avoided
        self._retries = replace(self._retries, barred=self._retries.barred - refused)
        return bool(refused)

    async def embed(self, inputs: Sequence[Sequence[int]], headers: Mapping[str, str]) -> list[list[float]]:
        """One vector for each input. Raises only ApiError."""
        return await self._run_batch(inputs, lambda backend: backend.embed(inputs, headers))

    async def rerank(self, pairs: Sequence[Pair], headers: Mapping[str, str]) -> list[float]:
        """One logit for each pair. Raises only ApiError."""
        return await self._run_batch([pair.ids for pair in pairs], lambda backend: backend.rerank(pairs, headers))

    async def _run_batch(self, inputs: Sequence[Sequence[int]], send: Callable[[Backend], Awaitable[T]]) -> T:
        needs = Needs(prompt_tokens=max(map(len, inputs), default=0), work=inputs)
        try:
            while True:
                replica = await self.acquire(needs)
                self.batch_delivered = True
                try:
                    with replica.watchdog.watch_embedding(sum(map(len, inputs))) as watch:
                        results = await send(replica.backend)
                        watch.heard()
                    return results
                except Exception as error:
                    self.batch_delivered = False
                    await self.recover(error, needs)
        finally:
            self.release()

    def _note_placement(self, waited: float) -> None:
        last, replica = self.placement, self.replica
        name, checkpoint = (replica.name, replica.checkpoint_label) if replica else (last.replica, last.checkpoint)
        self.placement = Placement(name, max(last.queue_seconds, waited), self._retries.moves, checkpoint)

    def _free_slot(self) -> None:
        if replica := self.replica:
            self.replica = None
            self._fleet.admission.release(replica, self._tenant)

    async def _enter(self, needs: Needs) -> None:
        fleet = self._fleet
        replica = self.replica = await fleet.admission.acquire(self._tenant, needs, self._prefix_hash)
        fleet.retry_budget.earn(fleet.settings.failover)
        fleet.observer.routed(fleet.model, replica.name, is_home(replica, fleet.replicas, self._prefix_hash))

    async def _move(self, needs: Needs, through_outage: bool) -> None:
        """Replicas often die together, so a retry is spent only on one that has just answered a probe."""
        while not (self.replica and await self.replica.health.confirm()):
            self._free_slot()
            self.replica = await self._fleet.admission.acquire(
                self._tenant, needs, self._prefix_hash, resuming=True, through_outage=through_outage
            )

    async def _back_off(self, replica: Replica, needs: Needs, produced: int | None) -> None:
        """Try the overloaded replica's peers. If they are too, only an answer that has begun is worth a wait."""
        fleet, now = self._fleet, time.monotonic()
        if self._overloaded_since is None or produced:
            self._overloaded_since = now
        tried, self._overloaded = self._overloaded, frozenset()
        peers = set(candidates(fleet.replicas, self._with_history(needs), fleet.settings.routing)) - {replica}
        if replica not in tried and peers - tried:
            self._overloaded = tried | {replica}
            return
        has_begun = produced or (self._asked and not self._asked.from_start)
        if not has_begun or now - self._overloaded_since >= fleet.settings.queue.outage_timeout:
            raise unavailable("the gateway or the model's engines are at capacity", "overloaded")
        await asyncio.sleep(random.uniform(0.2, 1) * _OVERLOAD_PAUSE)

    def _has_crashed_too_many(self, needs: Needs) -> bool:
        return self._crashes.count(needs.work) >= self._fleet.settings.failover.max_crashes

    def _refusal(self, failure: Failure, needs: Needs) -> UnavailableError | None:
        settings = self._fleet.settings.failover
        decision = decide(self._retries, failure, settings)
        if decision == "kills engines":
            return _kills_engines()
        possible = decision != "give up" and self._has_taker(needs)
        if possible and (decision == "retry" or self._fleet.retry_budget.spend(settings)):
            return None
        if self._has_crashed_too_many(needs):
            return _kills_engines()
        return unavailable("the engine failed, and no other could take over this request", "engine_failed")

    def _pass_over(self, replica: Replica, error: RequestError, needs: Needs, produced: int | None) -> None:
        """Raise the engine's refusal, unless it is of a constraint or a setting that another replica may accept."""
        if error.code not in ("unsupported_constraint", "unsupported_setting"):
            raise InvalidRequestError(str(error), param=error.param, code=error.code)
        alike = {peer for peer in self._fleet.replicas if peer.settings.backend == replica.settings.backend}
        unable = alike if error.code == "unsupported_constraint" else {replica}
        self._retries = replace(self._retries, barred=self._retries.barred | unable)
        if produced is not None or not self._has_taker(needs):
            param = error.param or "constraint"
            raise bad_field(param, str(error).removeprefix(f"{param}: "), code="unsupported")

    def _has_taker(self, needs: Needs) -> bool:
        return any(map(self._with_history(needs).met_by, self._fleet.replicas))

    def _with_history(self, needs: Needs) -> Needs:
        return replace(needs, avoided=self._retries.avoided | self._overloaded, barred=self._retries.barred)


def _kills_engines() -> UnavailableError:
    message = "engines went down while working on this request, so it is not tried again"
    return UnavailableError(message, code="engine_failed", retry_after=30, retryable=False)
