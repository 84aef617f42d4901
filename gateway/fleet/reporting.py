"""What a fleet tells of its replicas, and of what is worth counting."""

import logging
from typing import Literal

from msgspec import Struct

# An engine's own error text may have addresses or prompts, so it is logged at debug level only.
log = logging.getLogger("tokenway.fleet")

State = Literal["connecting", "up", "down", "draining", "drained"]


class LastFailure(Struct, frozen=True):
    cause: str  # in fixed words
    at: int  # Unix seconds


class ReplicaStatus(Struct, frozen=True, kw_only=True):
    """One replica, as `/status` and the metrics show it."""

    name: str
    backend: str
    state: State
    since: int  # Unix seconds
    healthy: bool
    running: int
    capacity: int
    tier: int
    weight: float
    checkpoint: str
    last_failure: LastFailure | None


class Observer:
    """Is told what happens in a fleet, and ignores it. The metrics are a subclass that counts it."""

    def routed(self, model: str, replica: str, prefix_hit: bool) -> None:
        """A replica was chosen: the one that the prompt's prefix belongs to, or another."""

    def retried(self, model: str, replica: str) -> None:
        """`replica` failed a request before its first token, and the request is tried again."""

    def failed_over(self, model: str, replica: str) -> None:
        """`replica` failed in mid-answer, and the answer is taken up again."""

    def ejected(self, model: str, replica: str) -> None:
        """`replica` was healthy and now gets no requests."""
