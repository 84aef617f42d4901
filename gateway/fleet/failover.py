"""What follows when a replica fails a sequence: whose fault it was, and whether to go on."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.backends import RequestError
from tokenway.gateway.errors import ApiError, bad_field
from tokenway.gateway.fleet.admission import unavailable
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.reporting import Ticket, log
from tokenway.gateway.fleet.settings import FailoverSettings
from tokenway.gateway.fleet.watchdog import StallError

_HEADWAY = 16  # tokens which show that a sequence is unlucky rather than harmful


class Journey(Struct, kw_only=True):
    """One sequence's way through the fleet."""

    ticket: Ticket
    needs: Needs
    key: int | None = None  # of its prefix
    admitted: bool = False  # it has had a replica, so it goes ahead of the queue
    moves: int = 0
    retries: int = 0  # moves since it last made headway
    crashes: int = 0  # replicas that went down on it since its last token
    arrived: float = 0.0  # at its present replica
    ejections: int = 0  # of that replica, by then
    blameless: bool = False  # that replica had gone silent before


class Failover:
    def __init__(self) -> None:
        self.settings = FailoverSettings()
        self._spent = 0.0  # of the retry budget

    def earn(self) -> None:
        self._spent = max(0.0, self._spent - self.settings.retry_ratio)

    async def judge(
        self, journey: Journey, replica: Replica, error: Exception, fleet: Sequence[Replica], *, produced: int | None
    ) -> None:
        """Eject the replica if that is due. Raise unless the sequence may be tried again.

        `produced` counts the tokens that it gave, and is None if it gave nothing at all.
        """
        advanced = produced is not None
        cause = str(error) if isinstance(error, StallError) else type(error).__name__
        log.info("%s failed a request: %s", replica.label, cause)
        log.debug("%s failed a request", replica.label, exc_info=error)
        needs = journey.needs
        went_down = await _went_down(journey, replica, error, fleet)
        if produced is not None:
            journey.crashes = 0
            if produced >= _HEADWAY:
                journey.retries = 0
            if not self.settings.across_checkpoints:
                needs.checkpoint = replica.checkpoint
        elif went_down:
            journey.crashes += not journey.blameless
        elif replica in needs.avoided or isinstance(error, StallError):
            needs.barred.add(replica)
        needs.avoided.add(replica)
        journey.moves += 1
        journey.retries += 1

        if journey.crashes >= self.settings.max_crashes:
            log.warning("a request is given up: %d replicas went down on it, last %s", journey.crashes, replica.label)
            # The OpenAI and Anthropic clients obey this header, and would otherwise carry it to the other replicas.
            message = "engines went down while working on this request, so it is not tried again"
            raise ApiError(
                message, status=503, code="engine_failed", retry_after=30, headers={"x-should-retry": "false"}
            )
        # A replica's death costs nothing, however many streams it had: they add no load by moving.
        free = went_down or advanced
        if (
            journey.retries > self.settings.max_retries
            or journey.moves > self.settings.max_moves
            or not any(map(needs.met_by, fleet))
            or not (free or self._pay())
        ):
            log.warning("a request is given up: %s failed it (%s), and it cannot be retried", replica.label, cause)
            raise unavailable("the engine failed, and no other could take over this request", "engine_failed")

    def _pay(self) -> bool:
        if self._spent + 1 > self.settings.retry_burst:
            return False
        self._spent += 1
        return True


async def _went_down(journey: Journey, replica: Replica, error: Exception, fleet: Sequence[Replica]) -> bool:
    health = replica.health
    if health.ejections != journey.ejections:
        return True
    hung = isinstance(error, StallError) and error.whole_replica
    failing = (
        not isinstance(error, StallError)
        and replica not in journey.needs.avoided
        and health.count_failure(journey.arrived)
    )
    # Failed requests never eject the last replica, since the next request may fare better. Only its probe does.
    if (hung or failing) and any(other.health.up for other in fleet if other is not replica):
        health.eject("it has gone silent" if hung else "its requests fail", until_it_serves=True)
    return not await health.confirm()


def pass_over(
    journey: Journey, replica: Replica, error: RequestError, fleet: Sequence[Replica], *, advanced: bool
) -> None:
    """Raise the engine's refusal, unless it is of a constraint that another kind of engine may know better."""
    if error.code != "unsupported_constraint":
        raise ApiError(str(error), param=error.param, code=error.code)
    journey.needs.barred.update(peer for peer in fleet if peer.settings.backend == replica.settings.backend)
    if advanced or not any(map(journey.needs.met_by, fleet)):
        raise bad_field(error.param or "response_format", str(error), code="unsupported")
