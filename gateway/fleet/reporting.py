"""What a fleet tells of its replicas, and of events worth counting."""

import logging
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

if TYPE_CHECKING:
    from tokenway.gateway.fleet.fleet import Fleet

# An engine's own error text may hold addresses or prompts, so it is logged at debug level only.
log = logging.getLogger("tokenway.fleet")

State = Literal["connecting", "up", "down", "draining", "drained"]


class LastFailure(Struct, frozen=True):
    cause: str  # in safe words
    at: int  # Unix seconds


class ReplicaStatus(Struct, frozen=True, kw_only=True):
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
    """Override the events that you want to count."""

    def routed(self, model: str, replica: str, prefix_hit: bool) -> None:
        """A replica was chosen: the one that the prompt's prefix belongs to, or another."""

    def retried(self, model: str, replica: str) -> None:
        """`replica` failed a request before its first token, and the request is tried again."""

    def failed_over(self, model: str, replica: str) -> None:
        """`replica` failed in mid-answer, and the answer is taken up again."""

    def ejected(self, model: str, replica: str) -> None:
        """`replica` was healthy and now gets no requests."""

    def closing(self, fleet: "Fleet") -> None:
        """Its model has been removed or replaced, and its requests go on until `closed`."""

    def closed(self, fleet: "Fleet") -> None:
        """It has no request left, or they have been cut off."""
