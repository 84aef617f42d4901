"""What a fleet tells of its replicas, and of events worth counting."""

import logging

from msgspec import Struct

# An engine's own error text may hold addresses or prompts, so it is logged at debug level only.
log = logging.getLogger("tokenway.fleet")


class ReplicaStatus(Struct, frozen=True, kw_only=True):
    name: str
    backend: str
    tier: int
    healthy: bool
    running: int
    capacity: int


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
