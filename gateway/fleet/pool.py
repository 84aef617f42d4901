"""The replicas of one model, behind one `generate` that outlives any of them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from tokenway.backends import EngineError, EngineSpec, RequestError, SetupError, Step, TokenRequest
from tokenway.gateway.fleet.admission import Admission
from tokenway.gateway.fleet.failover import Failover, Journey, pass_over
from tokenway.gateway.fleet.members import Members
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.prefixes import Prefixes
from tokenway.gateway.fleet.progress import Progress
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.reporting import Observer, ReplicaStatus, Ticket
from tokenway.gateway.fleet.routing import home
from tokenway.gateway.fleet.settings import FleetSettings, ReplicaSettings, RoutingSettings
from tokenway.gateway.fleet.watchdog import longest_step


class Pool:
    def __init__(self, model: str, spec: EngineSpec, observer: Observer) -> None:
        self._model = model
        self._observer = observer
        self._routing = RoutingSettings()
        self._members = Members(model, spec, self._changed, lambda replica: observer.ejected(model, replica.name))
        self._prefixes = Prefixes(spec.vocabulary.control_ids)
        self._admission = Admission()
        self._failover = Failover()
        self._sequences = 0
        self.longest_step = 1  # tokens that an engine may gather without seeming hung

    async def configure(self, replicas: Sequence[ReplicaSettings], settings: FleetSettings) -> None:
        """Start or reload. Unchanged replicas stay, removed ones drain, and if this raises nothing has changed."""
        await self._members.configure(replicas, settings)
        self._routing = settings.routing
        self._admission.settings = settings.queue
        self._failover.settings = settings.failover
        self.longest_step = longest_step(settings.timeouts)
        self._changed()

    async def close(self) -> None:
        """Let running and queued sequences finish, then free the engines. Cancel this to skip the wait."""
        try:
            while self._sequences:
                await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            await self._members.close(drain=False)
            raise
        await self._members.close(drain=True)

    @property
    def ready(self) -> bool:
        return any(replica.health.up for replica in self._members.replicas)

    @property
    def connecting(self) -> bool:
        """Some replica has neither passed nor failed its first check."""
        return not all(replica.health.attempted.is_set() for replica in self._members.replicas)

    @property
    def context_length(self) -> int | None:
        known = (replica.health.capabilities for replica in self._members.replicas)
        return max((able.context_length for able in known if able), default=None)

    @property
    def setup_error(self) -> SetupError | None:
        """Set when waiting will help no replica."""
        errors = [replica.health.setup_error for replica in self._members.replicas]
        return errors[0] if errors and all(errors) else None

    @property
    def routes_by_prefix(self) -> bool:
        return self._routing.prefix_affinity and len(self._members.replicas) > 1

    @property
    def queued(self) -> int:
        return self._admission.queued

    def status(self) -> list[ReplicaStatus]:
        return [replica.status() for replica in self._members.replicas]

    async def generate(self, request: TokenRequest, ticket: Ticket) -> AsyncGenerator[Step, None]:
        """The steps of one unbroken answer. Raises only ApiError."""
        journey = Journey(ticket=ticket, needs=Needs(prompt_tokens=len(request.prompt)))
        journey.needs.describe(request, open_ended=ticket.open_ended)
        if self.routes_by_prefix:
            journey.key = self._prefixes.key(request.prompt, ticket.affinity)
        progress = Progress(request)
        self._sequences += 1
        try:
            while progress.last is None:
                replica = await self._acquire(journey)
                asked = _clipped(progress.request, replica) if ticket.open_ended else progress.request
                failure: Exception = EngineError("the stream ended without a finish")
                try:
                    async with aclosing(replica.backend.generate(asked)) as steps:
                        with replica.watchdog.watch_generation(asked) as watch:
                            async for step in steps:
                                watch.heard()
                                if progress.record(step):
                                    yield step
                                elif progress.last:
                                    break
                                watch.listen()
                except Exception as error:
                    failure = error
                finally:
                    self._admission.release(replica, ticket.tenant)
                produced = progress.break_off(asked)
                if progress.last is None:
                    journey.needs.describe(progress.request, open_ended=ticket.open_ended)
                    await self._recover(journey, replica, failure, produced=produced)
        finally:
            self._sequences -= 1
        yield progress.last  # with the slot already free, however slowly the client reads

    async def embed(
        self, inputs: Sequence[Sequence[int]], headers: Mapping[str, str], ticket: Ticket
    ) -> list[list[float]]:
        """One vector for each input. Raises only ApiError."""
        journey = Journey(ticket=ticket, needs=Needs(prompt_tokens=max(map(len, inputs), default=0)))
        self._sequences += 1
        try:
            while True:
                replica = await self._acquire(journey)
                try:
                    with replica.watchdog.watch_embedding(sum(map(len, inputs))) as watch:
                        vectors = await replica.backend.embed(inputs, headers)
                        watch.heard()
                    return vectors
                except Exception as error:
                    failure = error
                finally:
                    self._admission.release(replica, ticket.tenant)
                await self._recover(journey, replica, failure, produced=None)
        finally:
            self._sequences -= 1

    async def _acquire(self, journey: Journey) -> Replica:
        ticket, began = journey.ticket, time.monotonic()
        try:
            if journey.admitted:
                replica = await self._acquire_confirmed(journey)
            else:
                replica = await self._admission.acquire(ticket.tenant, journey.needs, journey.key, resuming=False)
                journey.admitted = True
                self._failover.earn()
                self._observer.routed(self._model, replica.name, self._is_home(replica, journey))
        finally:
            ticket.queue_seconds = max(ticket.queue_seconds, time.monotonic() - began)
        ticket.replica = replica.name
        journey.arrived, journey.ejections = time.monotonic(), replica.health.ejections
        journey.blameless = replica.watchdog.silent and not journey.moves
        return replica

    async def _acquire_confirmed(self, journey: Journey) -> Replica:
        """Replicas often die together, so a retry is spent only on one that has just answered a probe."""
        tenant = journey.ticket.tenant
        while True:
            replica = await self._admission.acquire(tenant, journey.needs, journey.key, resuming=True)
            up = False
            try:
                up = await replica.health.confirm()
            finally:
                if not up:
                    self._admission.release(replica, tenant)
            if up:
                return replica

    async def _recover(self, journey: Journey, replica: Replica, error: Exception, *, produced: int | None) -> None:
        advanced = produced is not None
        if isinstance(error, RequestError):
            pass_over(journey, replica, error, self._members.replicas, advanced=advanced)
            return
        await self._failover.judge(journey, replica, error, self._members.replicas, produced=produced)
        journey.ticket.failovers += 1
        (self._observer.failed_over if advanced else self._observer.retried)(self._model, replica.name)

    def _is_home(self, replica: Replica, journey: Journey) -> bool:
        if journey.key is None:
            return len(self._members.replicas) == 1
        peers = [peer for peer in self._members.replicas if peer.settings.tier == replica.settings.tier]
        return replica is home([replica, *(peer for peer in peers if peer.health.up)], journey.key)

    def _changed(self) -> None:
        self._admission.update(self._members.replicas, self._routing)


def _clipped(request: TokenRequest, replica: Replica) -> TokenRequest:
    assert replica.health.capabilities is not None
    room = replica.health.capabilities.context_length - len(request.prompt) - len(request.generated)
    return request if request.max_tokens <= room else replace(request, max_tokens=room)
