"""Whether a sequence whose replica failed it is tried again. Ejecting the replica is for `health.py` to decide."""

from typing import Literal

from msgspec import Struct

from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.settings import FailoverSettings

PROGRESS_TOKENS = 16  # this many between failures show that the sequence is not their cause

Decision = Literal["retry", "retry within budget", "give up", "kills engines"]


class Failure(Struct, frozen=True, kw_only=True):
    replica: Replica
    produced: int | None  # tokens that it gave first; None if it gave nothing, not even the prompt's scores
    went_down: bool
    was_silent: bool  # it had stopped answering before this sequence came
    repeatable: bool  # a stall or a bug, which would only happen again on this replica


class RetryState(Struct, frozen=True):
    moves: int = 0
    retries: int = 0  # moves since the sequence last made progress
    crashes: int = 0  # replicas that went down on it since its last token
    avoided: frozenset[Replica] = frozenset()  # these failed it, and come last
    barred: frozenset[Replica] = frozenset()  # these get no further chance

    def after(self, failure: Failure) -> "RetryState":
        retries, crashes, barred = self.retries, self.crashes, self.barred
        if failure.produced is not None:
            retries, crashes = 0 if failure.produced >= PROGRESS_TOKENS else retries, 0
        elif failure.went_down:
            crashes += 0 if failure.was_silent and not self.moves else 1
        elif failure.repeatable or failure.replica in self.avoided:
            barred |= {failure.replica}
        return RetryState(self.moves + 1, retries + 1, crashes, self.avoided | {failure.replica}, barred)


def decide(state: RetryState, failure: Failure, settings: FailoverSettings) -> Decision:
    """`state` already counts `failure`."""
    if state.crashes >= settings.max_crashes:
        return "kills engines"
    if state.retries > settings.max_retries or state.moves > settings.max_moves:
        return "give up"
    # Streams that leave a dead replica add no load by moving, however many they are.
    return "retry" if failure.went_down or failure.produced is not None else "retry within budget"


class RetryBudget:
    """Keeps retries from multiplying the load on replicas that are up and failing."""

    def __init__(self) -> None:
        self._spent = 0.0

    def earn(self, settings: FailoverSettings) -> None:
        self._spent = max(0.0, self._spent - settings.retry_ratio)

    def spend(self, settings: FailoverSettings) -> bool:
        if affordable := self._spent + 1 <= settings.retry_burst:
            self._spent += 1
        return affordable
