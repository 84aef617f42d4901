"""The one record of where a piece of work has been. Recovery, the log and the trace all read it."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from tokenway.gateway.fleet.failures import BREAKDOWNS, Failure, Kind
from tokenway.gateway.fleet.replica import Replica

PROGRESS_TOKENS = 16  # a replica that made this many before it failed was not brought down by the work


class Decision(Enum):
    """What follows an attempt that has failed."""

    RETRY = auto()
    RETRY_ON_BUDGET = auto()  # the replica is up and failing, so the retry is paid for from the fleet's budget
    RETRY_AFTER_PAUSE = auto()
    REFUSE = auto()  # the request is at fault
    TURN_AWAY = auto()  # there is no room for it now
    GIVE_UP = auto()
    QUARANTINE = auto()  # give up, and tell the client not to try again: the work seems to kill engines


RETRIES = frozenset({Decision.RETRY, Decision.RETRY_ON_BUDGET, Decision.RETRY_AFTER_PAUSE})


class Attempt(Struct, kw_only=True):
    """One stay on one replica, from taking its slot to freeing it. Times are from time.monotonic."""

    replica: Replica
    checkpoint: str  # the replica's `checkpoint_label` at the time
    began: float
    ended: float | None = None

    # A steered answer sends several requests in one stay. These describe the latest.
    sent_at: float = 0.0
    position: int = 0  # the tokens that the answer had by then
    steps_before: int = 0  # the replica's count of steps by then, of all its streams
    was_silent: bool = False  # the replica had stopped answering already

    # These are set if that request fails.
    failure: Failure | None = None
    produced: int | None = None  # the tokens that came first. None if nothing did, not even the prompt's scores
    went_down: bool = False  # the replica has been down since the request was sent
    decision: Decision | None = None

    @property
    def kind_of_failure(self) -> Kind | None:
        return self.failure.kind if self.failure else None

    @property
    def broke_down(self) -> bool:
        return self.kind_of_failure in BREAKDOWNS

    @property
    def made_progress(self) -> bool:
        return (self.produced or 0) >= PROGRESS_TOKENS

    @property
    def is_crash(self) -> bool:
        """Whether the replica went down, and this work may be the reason."""
        has_alibi = self.was_silent or self.made_progress or self.kind_of_failure is Kind.UNREACHED
        return self.went_down and not has_alibi


class Placement(Struct, frozen=True):
    """Where work ran, and what it took to get there."""

    replica: str | None = None  # the last one
    queue_seconds: float = 0.0  # the longest wait
    failovers: int = 0
    checkpoint: str = ""  # the `checkpoint_label` of that replica

    @classmethod
    def of(cls, attempts: Sequence[Attempt], queue_seconds: float) -> "Placement":
        if not attempts:
            return cls(queue_seconds=queue_seconds)
        failovers = sum(attempt.decision in RETRIES and attempt.broke_down for attempt in attempts)
        return cls(attempts[-1].replica.name, queue_seconds, failovers, attempts[-1].checkpoint)

    @classmethod
    def merged(cls, choices: Sequence["Placement"]) -> "Placement":
        """That of a whole request. It has a checkpoint only if all its choices that were placed share one."""
        placed = [choice for choice in choices if choice.replica]
        checkpoints = {choice.checkpoint for choice in placed}
        return cls(
            replica=placed[-1].replica if placed else None,
            queue_seconds=max((choice.queue_seconds for choice in choices), default=0.0),
            failovers=sum(choice.failovers for choice in choices),
            checkpoint=checkpoints.pop() if len(checkpoints) == 1 else "",
        )
