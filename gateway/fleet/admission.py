"""Hands out the replicas' slots, and queues for them fairly between tenants."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from math import ceil, inf

from tokenway.gateway.errors import ApiError, RateLimitError, UnavailableError
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.routing import candidates, choose
from tokenway.gateway.fleet.settings import FleetSettings, QueueSettings, RoutingSettings

_RETRY_AFTER = 1.0
_EXTRA_SHARE = 0.25  # of a replica's capacity: the most slots that are added for tenants who are crowded out


def unavailable(message: str, code: str) -> UnavailableError:
    return UnavailableError(message, code=code, retry_after=_RETRY_AFTER)


def _all_down() -> ApiError:
    return unavailable("no engine that can serve this request is up", "no_healthy_replica")


def _over_share() -> ApiError:
    message = "this key has more than its share of the model's queue"
    return RateLimitError(message, code="rate_limit_exceeded", retry_after=_RETRY_AFTER)


def _extra_slots_below(replica: Replica) -> int:
    """A tenant with fewer sequences than this on a full replica gets an extra slot. 0 if nobody does.

    A slot cannot be taken back, and slow readers can keep theirs for as long as they like. So while one tenant holds
    most of a replica, others run beyond its capacity, and the next slots to come free are not filled again.
    """
    if replica.running >= replica.capacity + ceil(replica.capacity * _EXTRA_SHARE):
        return 0
    most = max(replica.running_by_tenant.values(), default=0)
    return most - 1 if 2 * most > replica.capacity else 0


def _decrement(counts: Counter[str], tenant: str) -> None:
    counts[tenant] -= 1
    if not counts[tenant]:
        del counts[tenant]


class _Waiter:
    def __init__(self, tenant: str, needs: Needs, prefix_hash: int | None, resuming: bool, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        self.tenant = tenant
        self.needs = needs
        self.prefix_hash = prefix_hash
        self.resuming = resuming
        self.deadline = loop.time() + timeout
        self.candidates: Sequence[Replica] = ()
        self.timer: asyncio.TimerHandle | None = None
        self.outcome: Replica | ApiError | None = None
        self.settled = asyncio.Event()


class Admission:
    """A slot is handed on as soon as it is free, so a newcomer that finds a free one overtakes nobody."""

    def __init__(self) -> None:
        self._settings = QueueSettings()
        self.queued = 0
        self._routing = RoutingSettings()
        self._replicas: Sequence[Replica] = ()
        self._running: Counter[str] = Counter()
        # Dicts serve as ordered sets. Sequences that lost their replica have a line of their own, under None.
        self._lines: dict[str | None, dict[_Waiter, None]] = {}

    def update(self, replicas: Sequence[Replica], settings: FleetSettings) -> None:
        """Replicas have come, gone or changed."""
        self._replicas, self._routing, self._settings = replicas, settings.routing, settings.queue
        waiters = [waiter for line in self._lines.values() for waiter in line]
        for waiter in waiters:
            able = candidates(replicas, waiter.needs, self._routing)
            # A drain must not lose what was accepted before it, even when no other replica can take that.
            self._set_candidates(waiter, able or [old for old in waiter.candidates if old.draining and old.health.up])
        for replica in sorted(replicas, key=lambda replica: replica.settings.tier):
            self._offer(replica)

    async def acquire(
        self,
        tenant: str,
        needs: Needs,
        prefix_hash: int | None,
        *,
        resuming: bool = False,
        through_outage: bool = False,
    ) -> Replica:
        able = candidates(self._replicas, needs, self._routing)
        if replica := choose(able, prefix_hash, self._routing) or self._with_extra_slot(able, tenant):
            self._take(replica, tenant)
            return replica
        if not able and not through_outage:
            hopeless = not resuming and self._replicas and not any(map(needs.met_by, self._replicas))
            raise needs.refusal(self._replicas) if hopeless else _all_down()
        if not resuming:
            self._make_room(tenant)
        waiter = _Waiter(tenant, needs, prefix_hash, resuming, self._settings.timeout)
        self._lines.setdefault(None if resuming else tenant, {})[waiter] = None
        self.queued += 1
        self._set_candidates(waiter, able)
        return await self._wait(waiter)

    def release(self, replica: Replica, tenant: str) -> None:
        replica.running -= 1
        _decrement(replica.running_by_tenant, tenant)
        _decrement(self._running, tenant)
        self._offer(replica)
        replica.report_if_drained()

    async def _wait(self, waiter: _Waiter) -> Replica:
        try:
            await waiter.settled.wait()
        except asyncio.CancelledError:
            if waiter.outcome is None:
                self._leave(waiter)
            elif isinstance(waiter.outcome, Replica):
                self.release(waiter.outcome, waiter.tenant)
            raise
        if isinstance(waiter.outcome, Replica):
            return waiter.outcome
        assert waiter.outcome is not None
        raise waiter.outcome

    def _take(self, replica: Replica, tenant: str) -> None:
        replica.running += 1
        replica.running_by_tenant[tenant] += 1
        self._running[tenant] += 1

    def _with_extra_slot(self, full: Sequence[Replica], tenant: str) -> Replica | None:
        lenders = (replica for replica in full if replica.running_by_tenant[tenant] < _extra_slots_below(replica))
        return min(lenders, key=lambda replica: (replica.settings.tier, replica.running), default=None)

    def _make_room(self, tenant: str) -> None:
        """A tenant may fill an idle queue, and gives places back as others need them."""
        lines = {name: line for name, line in self._lines.items() if name is not None}
        if sum(map(len, lines.values())) < self._settings.size:
            return
        own = len(lines.get(tenant, ()))
        longest = max(lines.values(), key=len, default={})
        if len(longest) > own + 1:
            self._settle(next(reversed(longest)), _over_share())
        elif len(lines) > 1 and own == len(longest):
            raise _over_share()
        else:
            raise unavailable("the model is at capacity and its queue is full", "overloaded")

    def _set_candidates(self, waiter: _Waiter, able: Sequence[Replica]) -> None:
        """Also sets the waiter's timer, which is shorter while it has no candidate."""
        unchanged = bool(able) == bool(waiter.candidates)
        waiter.candidates = able
        if waiter.timer:
            if unchanged:
                return
            waiter.timer.cancel()
        loop = asyncio.get_running_loop()
        if able:
            error = unavailable("the model is at capacity, and the request waited too long", "overloaded")
            waiter.timer = loop.call_at(waiter.deadline, self._settle, waiter, error)
        else:
            deadline = min(waiter.deadline, loop.time() + self._settings.outage_timeout)
            waiter.timer = loop.call_at(deadline, self._settle, waiter, _all_down())

    def _offer(self, replica: Replica) -> None:
        while self.queued and (waiter := self._next_for(replica)):
            chosen = choose(waiter.candidates, waiter.prefix_hash, self._routing) or replica
            self._take(chosen, waiter.tenant)
            self._settle(waiter, chosen)
            if waiter.tenant in self._lines:
                self._lines[waiter.tenant] = self._lines.pop(waiter.tenant)  # equals take turns

    def _next_for(self, replica: Replica) -> _Waiter | None:
        """Answers that were broken off come first, then the tenant that has the least running."""
        limit = inf if replica.running < replica.capacity else _extra_slots_below(replica)
        if not limit:
            return None
        held = replica.running_by_tenant
        names = [name for name in self._lines if name is None or held[name] < limit]
        for name in sorted(names, key=lambda name: -1 if name is None else self._running[name]):
            for waiter in self._lines[name]:
                if replica in waiter.candidates and held[waiter.tenant] < limit:
                    return waiter
        return None

    def _settle(self, waiter: _Waiter, outcome: Replica | ApiError) -> None:
        self._leave(waiter)
        waiter.outcome = outcome
        waiter.settled.set()

    def _leave(self, waiter: _Waiter) -> None:
        name = None if waiter.resuming else waiter.tenant
        del self._lines[name][waiter]
        if not self._lines[name]:
            del self._lines[name]
        self.queued -= 1
        if waiter.timer:
            waiter.timer.cancel()
