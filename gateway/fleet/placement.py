"""Where a request ran, in brief."""

from collections.abc import Iterable

from msgspec import Struct

from tokenway.gateway.fleet.lease import Lease


class Placement(Struct, frozen=True):
    """What the attempts of all of a request's choices come to."""

    replica: str | None = None  # the last one
    queue_seconds: float = 0.0  # the longest wait
    failovers: int = 0
    checkpoint: str = ""  # the `checkpoint_label` that its choices ended on, if that is the same for all

    @classmethod
    def of(cls, leases: Iterable[Lease]) -> "Placement":
        replica = None
        queue_seconds = 0.0
        failovers = 0
        checkpoints = set()
        for lease in leases:
            queue_seconds = max(queue_seconds, lease.longest_wait)
            for attempt in lease.attempts:
                failovers += attempt.is_failover
            if lease.attempts:
                replica = lease.attempts[-1].replica.name
                checkpoints.add(lease.attempts[-1].checkpoint)
        return cls(replica, queue_seconds, failovers, checkpoints.pop() if len(checkpoints) == 1 else "")
