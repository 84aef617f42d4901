"""The replicas of one model, and what all the sequences on them share."""

import asyncio
from collections.abc import Sequence

from tokenway.backends import Capabilities, ConstraintKind, EngineError, EngineSpec, SetupError
from tokenway.gateway.fleet.admission import Admission
from tokenway.gateway.fleet.members import Members
from tokenway.gateway.fleet.prefixes import Prefixes
from tokenway.gateway.fleet.quarantine import Quarantine
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.reporting import Observer, ReplicaStatus, log
from tokenway.gateway.fleet.retries import RetryBudget
from tokenway.gateway.fleet.settings import FleetSettings, ReplicaSettings


class _Users:
    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


class Fleet:
    def __init__(self, model: str, spec: EngineSpec, observer: Observer) -> None:
        self.model = model
        self.task = "embed" if spec.embeddings else "rerank" if spec.rerank else "generate"
        self.observer = observer
        self.settings = FleetSettings()
        self.prefixes = Prefixes(spec.vocabulary.control_ids)
        self.admission = Admission()
        self.retry_budget = RetryBudget()
        self.quarantine = Quarantine()
        self._members = Members(model, spec, observer, self._replicas_changed)
        self._users = _Users()
        self.context_length: int | None = None  # the longest of any replica

    async def configure(self, replicas: Sequence[ReplicaSettings], settings: FleetSettings) -> None:
        """Start or reload. Unchanged replicas stay, removed ones drain, and if this raises nothing has changed."""
        await self._members.configure(replicas, settings)
        self.settings = settings
        self._replicas_changed()
        if not self.ready and any(replica.drain for replica in replicas):
            log.warning("every replica of %s is draining or down, so new requests for it get a 503", self.model)

    async def reached(self) -> None:
        """Wait for the first tries at connecting. If no replica is up then, raise the cause."""
        while not self.ready and self.connecting:
            await asyncio.sleep(0.05)
        if not self.ready:
            causes = (replica.health.connect_error for replica in self.replicas)
            lack = "every replica has `drain: true`" if self._members.configured else "its host name has no address"
            raise EngineError(str(next(filter(None, causes), lack)))

    def in_use(self) -> _Users:
        """A block under it keeps `close` waiting."""
        return self._users

    async def close(self) -> None:
        """Let its users finish, then free the engines. Cancel this to skip the wait."""
        try:
            if self._users.count:
                self.observer.closing(self)
            while self._users.count:
                for replica in self.replicas:  # each time, since DNS may add one
                    replica.drain()
                await asyncio.sleep(0.05)
        finally:
            self.observer.closed(self)
            await self._members.close(drain=not self._users.count)

    @property
    def replicas(self) -> Sequence[Replica]:
        """Those that take new work."""
        return self._members.replicas

    @property
    def capabilities(self) -> list[Capabilities]:
        """Of each replica that has ever connected. Draining ones count only when there are no others."""
        return _known_capabilities(self.replicas) or _known_capabilities(self._members.configured)

    @property
    def ready(self) -> bool:
        return any(replica.health.up for replica in self.replicas)

    @property
    def connecting(self) -> bool:
        """Some replica has neither passed nor failed its first check."""
        return not all(replica.health.attempted.is_set() for replica in self.replicas)

    @property
    def setup_error(self) -> SetupError | None:
        """Set when waiting will help no replica."""
        errors = [error for each in self.replicas if isinstance(error := each.health.connect_error, SetupError)]
        return errors[0] if errors and len(errors) == len(self.replicas) else None

    @property
    def routes_by_prefix(self) -> bool:
        return self.settings.routing.prefix_affinity and len(self.replicas) > 1

    @property
    def queued(self) -> int:
        return self.admission.queued

    def enforces(self, kind: ConstraintKind) -> bool:
        return any(kind in able.constraints for able in self.capabilities)

    def status(self) -> list[ReplicaStatus]:
        """Removed replicas come last. One of those may have the name of its successor."""
        return [replica.status() for replica in (*self._members.configured, *self._members.leaving)]

    def _replicas_changed(self) -> None:
        self.context_length = max((able.context_length for able in self.capabilities), default=None)
        self.admission.update(self.replicas, self.settings)


def _known_capabilities(replicas: Sequence[Replica]) -> list[Capabilities]:
    return [able for replica in replicas if (able := replica.health.capabilities)]
