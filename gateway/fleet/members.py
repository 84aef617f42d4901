"""Turns the config's entries into running replicas, and keeps them so through reloads and DNS changes."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from urllib.parse import urlsplit

from msgspec.structs import replace

from tokenway.backends import EngineSpec, SetupError
from tokenway.gateway.fleet.discovery import Discovery
from tokenway.gateway.fleet.replica import Replica, short_hash
from tokenway.gateway.fleet.reporting import Observer, log
from tokenway.gateway.fleet.settings import FleetSettings, ReplicaSettings


class Members:
    """The replicas that one fleet has at each moment. It calls `changed` when one comes, goes, or goes up or down."""

    def __init__(self, model: str, spec: EngineSpec, observer: Observer, changed: Callable[[], None]) -> None:
        self.spec = spec
        self.replicas: list[Replica] = []  # those that take new work
        self.configured: list[Replica] = []  # also those with `drain`
        self.new_replica = partial(Replica, model, observer=observer, changed=changed)
        self._changed = changed
        self._entries: dict[str, _Entry] = {}
        self._retiring: dict[asyncio.Task[None], Replica] = {}

    @property
    def leaving(self) -> list[Replica]:
        """Those that have been removed, and still have work."""
        return [replica for replica in self._retiring.values() if replica.running]

    async def configure(self, replicas: Sequence[ReplicaSettings], fleet: FleetSettings) -> None:
        """Starts the replicas that are new, and retires those that are gone. If it raises, nothing has changed.

        The old replicas serve until the new ones have had their chance to connect.
        """
        named = name_all(replicas)
        kept = {
            name: entry
            for name, entry in self._entries.items()
            if name in named and entry.runs_the_same(named[name], fleet)
        }
        added = {name: _Entry(self, name, settings, fleet) for name, settings in named.items() if name not in kept}
        try:
            for entry in added.values():
                await entry.start()
            await _first_attempts(added.values(), fleet.timeouts.connect)
        except BaseException:
            for entry in added.values():
                entry.stop()
            raise
        for name, entry in self._entries.items():
            if name in kept:
                entry.apply(named[name], fleet)
            else:
                for replica in entry.replicas.values():
                    replica.drain()
                entry.stop()
        self._entries = {name: kept.get(name) or added[name] for name in named}
        self.refresh()

    async def close(self, *, drain: bool) -> None:
        """Frees every engine. With `drain`, each one's running work finishes first."""
        for entry in self._entries.values():
            entry.stop()
        self._entries = {}
        self.refresh()
        if not drain:
            await asyncio.sleep(0)  # a task that is cancelled before it starts would skip its clean-up
            for task in self._retiring:
                task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)

    def refresh(self) -> None:
        """Lists the entries' replicas anew."""
        self.configured = [replica for entry in self._entries.values() for replica in entry.replicas.values()]
        self.replicas = [replica for replica in self.configured if not replica.settings.drain]
        self._changed()

    def retire(self, replica: Replica) -> None:
        """Closes a replica in the background, once its work has finished."""
        task = asyncio.create_task(replica.close())
        self._retiring[task] = replica
        task.add_done_callback(self._retiring.pop)


class _Entry:
    """One item under `replicas:`. It stands for one replica or, with `discover`, for one at each address."""

    def __init__(self, members: Members, name: str, settings: ReplicaSettings, fleet: FleetSettings) -> None:
        self.replicas: dict[str | None, Replica] = {}  # by address, which is None without `discover`
        self._members = members
        self._name = name
        self._settings = settings
        self._fleet = fleet
        self._discovery: Discovery | None = None
        self._following: asyncio.Task[None] | None = None

    def runs_the_same(self, settings: ReplicaSettings, fleet: FleetSettings) -> bool:
        """Whether its running replicas can stay under these new settings."""
        spec = self._members.spec
        old = self._settings
        same_kind = (settings.backend, settings.discover) == (old.backend, old.discover)
        return same_kind and spec_for(spec, settings, fleet) == spec_for(spec, old, self._fleet)

    async def start(self) -> None:
        if self._settings.discover:
            # Bad options are refused now, and not when the first address turns up.
            pattern = self._build(self._name, None)
            await pattern.close()
            host = urlsplit(self._settings.url or "").hostname or ""
            self._discovery = Discovery(pattern.label, host, self._fleet.discovery, self._found)
            self._following = asyncio.create_task(self._discovery.follow())
            return
        replica = self.replicas[None] = self._build(self._name, None)
        if replica.backend.in_process:
            await replica.health.connect()
        replica.start()

    async def attempted(self) -> None:
        """Waits until each of its replicas has passed or failed its first try at connecting."""
        if self._discovery:
            await self._discovery.attempted.wait()
        for replica in list(self.replicas.values()):
            await replica.health.attempted.wait()

    def apply(self, settings: ReplicaSettings, fleet: FleetSettings) -> None:
        self._settings = settings
        self._fleet = fleet
        if self._discovery:
            self._discovery.settings = fleet.discovery
        for replica in self.replicas.values():
            replica.apply(settings, fleet)

    def stop(self) -> None:
        if self._following:
            self._following.cancel()
        for replica in self.replicas.values():
            self._members.retire(replica)

    def _found(self, addresses: set[str]) -> None:
        """Starts a replica for each new address, and retires those whose address has gone."""
        if addresses == self.replicas.keys():
            return
        for new in sorted(addresses):
            if new not in self.replicas:
                self.replicas[new] = self._build(f"{self._name}-{short_hash(new)}", new)
                self.replicas[new].start()
        for gone in self.replicas.keys() - addresses:
            log.info("%s has left DNS", self.replicas[gone].label)
            self.replicas[gone].drain()
            self._members.retire(self.replicas.pop(gone))
        self._members.refresh()

    def _build(self, name: str, address: str | None) -> Replica:
        spec = replace(spec_for(self._members.spec, self._settings, self._fleet), address=address)
        replica = self._members.new_replica(name, spec, self._settings, self._fleet)
        log.debug("%s is at %s", replica.label, address or spec.url or spec.model)
        return replica


def spec_for(spec: EngineSpec, settings: ReplicaSettings, fleet: FleetSettings) -> EngineSpec:
    """Fills in the model's `spec` for one replica."""
    return replace(
        spec,
        model=settings.source or spec.model,
        url=settings.url,
        served_name=settings.served_name,
        api_key=settings.api_key,
        ca_file=settings.ca_file,
        options=settings.options,
        # A new connect timeout is no reason to load weights again.
        connect_timeout=fleet.timeouts.connect if settings.url else spec.connect_timeout,
    )


async def _first_attempts(entries: Iterable[_Entry], patience: float) -> None:
    """Waits for the entries' first tries at connecting, for at most `patience` seconds."""
    try:
        async with asyncio.timeout(patience):
            for entry in entries:
                await entry.attempted()
    except TimeoutError:
        log.warning("some replicas are slow to connect: they join when they have")


def name_all(replicas: Sequence[ReplicaSettings]) -> dict[str, ReplicaSettings]:
    """Gives each replica by its name, and makes up a name for those that have none.

    Such a name shows no address. It does not depend on the order of the list either, since routing hashes it.
    """
    named: dict[str, ReplicaSettings] = {}
    for settings in sorted(replicas, key=lambda settings: settings.name is None):  # given names first
        if settings.name in named:
            raise SetupError(f"two replicas are named {settings.name!r}: give each its own name")
        name = stem = settings.name or _default_name(settings)
        copies = 1
        while name in named:
            copies += 1
            name = f"{stem}-{copies}"
        named[name] = settings
    return named


def _default_name(settings: ReplicaSettings) -> str:
    place = " ".join(filter(None, (settings.url, settings.source, settings.served_name)))
    return f"{settings.backend}-{short_hash(place)}" if place else settings.backend
