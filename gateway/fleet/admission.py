"""Hands out the replicas' slots, and queues for them fairly between accounts."""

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
_EXTRA_SHARE = 0.25  # of a replica's capacity: the most slots that are added for accounts that are crowded out


class OutageError(UnavailableError):
    """No replica that could run the work is up."""


class _Waiter:
    """A piece of work in a queue. It leaves with a replica whose slot is then its own, or with an error."""

    def __init__(self, account: str, needs: Needs, prefix_hash: int | None, resuming: bool, timeout: float) -> None:
        self.account = account
        self.needs = needs
        self.prefix_hash = prefix_hash
        self.resuming = resuming
        self.deadline = asyncio.get_running_loop().time() + timeout
        self.candidates: Sequence[Replica] = ()
        self.has_prospect = False  # it has a candidate, or one is on its way
        self.timer: asyncio.TimerHandle | None = None
        self.outcome: Replica | ApiError | None = None
        self.settled = asyncio.Event()


_Queue = dict[_Waiter, None]  # an ordered set, oldest first


class Admission:
    """The slots and the queues of one model.

    Each account has a queue, and work that has lost its replica has one that comes before them all. A slot is handed on
    as soon as it is free, so a newcomer that finds a free one overtakes nobody.
    """

    def __init__(self, *, scale_from_zero: bool) -> None:
        self.queued = 0
        self._scale_from_zero = scale_from_zero
        self._settings = QueueSettings()
        self._routing = RoutingSettings()
        self._replicas: Sequence[Replica] = ()
        self._running: Counter[str] = Counter()  # by account, on all replicas
        self._resuming: _Queue = {}
        self._queues: dict[str, _Queue] = {}  # by account. None is empty, and the one served last comes last

    def update(self, replicas: Sequence[Replica], settings: FleetSettings) -> None:
        """Takes note that replicas have come, gone or changed, and hands out any slots that this frees."""
        self._replicas = replicas
        self._routing = settings.routing
        self._settings = settings.queue
        for queue in (self._resuming, *self._queues.values()):
            for waiter in queue:
                self._update_candidates(waiter)
        for replica in sorted(replicas, key=lambda replica: replica.settings.tier):
            self._offer(replica)

    async def acquire(
        self,
        account: str,
        needs: Needs,
        prefix_hash: int | None,
        *,
        resuming: bool = False,  # the work has had a replica before
        through_outage: bool = False,  # it waits even while no replica that could run it is up
    ) -> Replica:
        """Takes a slot, after a wait if need be. Raises ApiError if there will be none."""
        available = candidates(self._replicas, needs, self._routing)
        replica = choose(available, prefix_hash, self._routing) or self._with_extra_slot(available, account)
        if replica:
            self._take(replica, account)
            return replica
        if not (available or through_outage or self._expects_replica(needs)):
            raise self._refusal(needs, resuming)

        waiter = _Waiter(account, needs, prefix_hash, resuming, self._settings.timeout)
        if resuming:
            self._resuming[waiter] = None
        else:
            self._make_room_in_queue(account)
            self._queues.setdefault(account, {})[waiter] = None
        self.queued += 1
        waiter.candidates = available
        waiter.has_prospect = self._has_prospect(waiter)
        self._set_timer(waiter)
        return await self._wait(waiter)

    def release(self, replica: Replica, account: str) -> None:
        replica.running -= 1
        _decrement(replica.running_by_account, account)
        _decrement(self._running, account)
        self._offer(replica)
        replica.report_if_drained()

    def _take(self, replica: Replica, account: str) -> None:
        replica.running += 1
        replica.running_by_account[account] += 1
        self._running[account] += 1

    def _with_extra_slot(self, full: Sequence[Replica], account: str) -> Replica | None:
        """The best of these full replicas that has an extra slot for the account, if any has."""
        lenders = [replica for replica in full if replica.running_by_account[account] < _extra_slots_below(replica)]
        return min(lenders, key=lambda replica: (replica.settings.tier, replica.running), default=None)

    def _has_prospect(self, waiter: _Waiter) -> bool:
        return bool(waiter.candidates) or self._expects_replica(waiter.needs)

    def _expects_replica(self, needs: Needs) -> bool:
        """Whether a replica that could run the work is being restarted, or can be expected to scale up."""
        able = [replica for replica in self._replicas if needs.met_by(replica)]
        if self._scale_from_zero:
            return bool(able) or not self._replicas
        return any(replica.health.is_restarting for replica in able)

    def _refusal(self, needs: Needs, resuming: bool) -> ApiError:
        """Why work has no candidate: the replicas that could run it are down, or none could."""
        could_run = any(needs.met_by(replica) for replica in self._replicas)
        if could_run or resuming or not self._replicas:
            return _outage()
        return needs.refusal(self._replicas)

    def _make_room_in_queue(self, account: str) -> None:
        """Frees a place for a newcomer, or raises. An account may fill an idle queue, but must give places back."""
        if self.queued - len(self._resuming) < self._settings.size:
            return
        own_length = len(self._queues.get(account, ()))
        longest = max(self._queues.values(), key=len, default={})
        if len(longest) > own_length + 1:
            newest = next(reversed(longest))
            self._settle(newest, _over_share())
        elif len(self._queues) > 1 and own_length == len(longest):
            raise _over_share()
        else:
            raise unavailable("the model is at capacity and its queue is full", "overloaded")

    async def _wait(self, waiter: _Waiter) -> Replica:
        try:
            await waiter.settled.wait()
        except asyncio.CancelledError:
            if waiter.outcome is None:
                self._leave_queue(waiter)
            elif isinstance(waiter.outcome, Replica):
                self.release(waiter.outcome, waiter.account)
            raise
        if isinstance(waiter.outcome, Replica):
            return waiter.outcome
        assert waiter.outcome is not None
        raise waiter.outcome

    def _update_candidates(self, waiter: _Waiter) -> None:
        before = waiter.candidates
        # A drain must not lose what was accepted before it, even when no other replica can take that.
        draining = [replica for replica in before if replica.draining and replica.health.up]
        waiter.candidates = candidates(self._replicas, waiter.needs, self._routing) or draining
        has_prospect = self._has_prospect(waiter)
        if has_prospect != waiter.has_prospect:
            waiter.has_prospect = has_prospect
            self._set_timer(waiter)

    def _set_timer(self, waiter: _Waiter) -> None:
        """Sets when the waiter gives up, which is sooner while it has no prospect of a replica."""
        loop = asyncio.get_running_loop()
        if waiter.timer:
            waiter.timer.cancel()
        deadline = waiter.deadline
        if not waiter.has_prospect:
            deadline = min(deadline, loop.time() + self._settings.outage_timeout)
        waiter.timer = loop.call_at(deadline, self._give_up, waiter)

    def _give_up(self, waiter: _Waiter) -> None:
        if waiter.candidates:
            self._settle(waiter, unavailable("the model is at capacity, and the request waited too long", "overloaded"))
        else:
            self._settle(waiter, _outage())

    def _offer(self, replica: Replica) -> None:
        """Starts waiters for as long as the replica has room for one."""
        while self.queued and (waiter := self._next_for(replica)):
            chosen = choose(waiter.candidates, waiter.prefix_hash, self._routing) or replica
            self._take(chosen, waiter.account)
            self._settle(waiter, chosen)
            if waiter.account in self._queues:  # it goes to the back, so that equals take turns
                self._queues[waiter.account] = self._queues.pop(waiter.account)

    def _next_for(self, replica: Replica) -> _Waiter | None:
        """The waiter that gets this replica's next slot: one that is resuming, or else of the least served account."""
        is_full = replica.running >= replica.capacity
        limit = _extra_slots_below(replica) if is_full else inf
        if limit == 0:
            return None

        def may_have_slot(account: str) -> bool:
            return replica.running_by_account[account] < limit

        accounts = sorted(filter(may_have_slot, self._queues), key=lambda account: self._running[account])
        for queue in (self._resuming, *(self._queues[account] for account in accounts)):
            for waiter in queue:
                if replica in waiter.candidates and may_have_slot(waiter.account):
                    return waiter
        return None

    def _settle(self, waiter: _Waiter, outcome: Replica | ApiError) -> None:
        self._leave_queue(waiter)
        waiter.outcome = outcome
        waiter.settled.set()

    def _leave_queue(self, waiter: _Waiter) -> None:
        if waiter.resuming:
            del self._resuming[waiter]
        else:
            queue = self._queues[waiter.account]
            del queue[waiter]
            if not queue:
                del self._queues[waiter.account]
        self.queued -= 1
        if waiter.timer:
            waiter.timer.cancel()


def unavailable(message: str, code: str) -> UnavailableError:
    return UnavailableError(message, code=code, retry_after=_RETRY_AFTER)


def _outage() -> UnavailableError:
    message = "no engine that can serve this request is up"
    return OutageError(message, code="no_healthy_replica", retry_after=_RETRY_AFTER)


def _over_share() -> RateLimitError:
    message = "this key has more than its share of the model's queue"
    return RateLimitError(message, code="rate_limit_exceeded", retry_after=_RETRY_AFTER)


def _extra_slots_below(replica: Replica) -> int:
    """An account that holds fewer slots than this on a full replica gets an extra one. It is 0 if none does.

    A slot cannot be taken back, and slow readers can keep theirs for as long as they like. So while one account holds
    most of a replica, others run beyond its capacity, and the next slots to come free are not filled again.
    """
    if replica.running >= replica.capacity + ceil(replica.capacity * _EXTRA_SHARE):
        return 0
    largest_share = max(replica.running_by_account.values(), default=0)
    is_dominated = 2 * largest_share > replica.capacity
    return largest_share - 1 if is_dominated else 0


def _decrement(counts: Counter[str], account: str) -> None:
    counts[account] -= 1
    if not counts[account]:
        del counts[account]
