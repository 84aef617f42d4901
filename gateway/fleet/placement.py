"""Where a request ran, in brief."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.gateway.fleet.lease import Lease


class Placement(Struct, frozen=True):
    """What the attempts of all of a request's choices come to."""

    replica: str | None = None  # the last one
    queue_seconds: float = 0.0  # the longest wait
    failovers: int = 0
    pauses: int = 0
    checkpoint: str = ""  # the `checkpoint_label` that its choices ended on, if that is the same for all

    @classmethod
    def of(cls, leases: Sequence[Lease]) -> "Placement":
        replica = None
        queue_seconds = 0.0
        failovers = 0
        pauses = 0
        for lease in leases:
            queue_seconds = max(queue_seconds, lease.longest_wait)
            for attempt in lease.attempts:
                replica = attempt.replica.name
                failovers += attempt.is_failover
                pauses += attempt.paused_for is not None
        return cls(replica, queue_seconds, failovers, pauses, common_checkpoint(leases))


def common_checkpoint(leases: Sequence[Lease]) -> str:
    """The label of the checkpoint that all the choices ended on. It is empty if they ended on several."""
    checkpoints = {lease.attempts[-1].checkpoint for lease in leases if lease.attempts}
    return checkpoints.pop() if len(checkpoints) == 1 else ""
