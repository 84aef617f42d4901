"""What a pool tells its callers: about one request, about its replicas, and about events worth counting."""

import logging

from msgspec import Struct

# An engine's own error text may hold addresses or prompts, so it is logged at debug level only.
log = logging.getLogger("tokenway.fleet")


class Ticket(Struct, kw_only=True):
    """One for each HTTP request, shared by its choices."""

    tenant: str = "anonymous"  # the queue is fair between tenants
    open_ended: bool = False  # `max_tokens` is only a ceiling, to be clipped to the replica's context
    affinity: int | None = None  # how many leading tokens identify the conversation, where that is known

    # The pool fills in these.
    queue_seconds: float = 0.0  # the longest wait of any choice
    replica: str | None = None
    failovers: int = 0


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
