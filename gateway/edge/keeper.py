"""What workers share without a server: their parent process keeps the limits, the stored responses and the engines.

Each worker has a socket pair to the parent, which no other process can reach.
"""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenway.backends.channel import Answerer, Channel, Method
from tokenway.backends.supervision import Supervisor
from tokenway.gateway.access.ledger import Balance, Charge, LocalLedger, SharedLedger
from tokenway.gateway.access.settings import Limits
from tokenway.gateway.config.settings import ServerSettings
from tokenway.gateway.fleet.hosting import Residency
from tokenway.gateway.storage import MemoryStore, store_unavailable


class Keeper:
    """The parent's side: what is shared, and a task that answers each worker."""

    def __init__(self, settings: ServerSettings, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._residency = Residency(settings.engines_budget())
        self._store = MemoryStore(settings.stored_responses)
        self._ledger = LocalLedger()
        self._serving: dict[asyncio.Task[None], socket.socket] = {}

    def new_link(self, loop: asyncio.AbstractEventLoop) -> socket.socket:
        """Gives the end of a link for a new worker, whose calls are answered whenever `loop` runs."""
        ours, theirs = socket.socketpair()
        task = loop.create_task(self._serve(ours))
        self._serving[task] = ours
        task.add_done_callback(self._serving.pop)
        return theirs

    def disown_links(self) -> None:
        """Closes, in a new worker, its copies of the parent's ends. With those open, none would see the parent go."""
        for link in self._serving.values():
            link.close()

    async def close(self) -> None:
        """For when every worker has ended. It waits for their engines to end too."""
        await asyncio.gather(*self._serving, return_exceptions=True)
        await self._store.close()

    async def _serve(self, link: socket.socket) -> None:
        """Answers one worker until it ends, and then frees the permits that its requests had."""
        permits: dict[str, Limits] = {}  # by request

        async def charge(holder: Limits, charge: Charge) -> Balance:
            balance = self._ledger.charge(holder, charge)
            if charge.permit == "take" and balance.shortage is None and holder.max_concurrency:
                permits[charge.request] = holder
            elif charge.permit == "free":
                permits.pop(charge.request, None)
            return balance

        methods: dict[str, Method] = {
            "charge": charge,
            "get": lambda owner, names, renew: self._store.get(owner, names, renew=renew),
            "put": self._store.put,
            "delete": self._store.delete,
            **self._supervisor.methods,
            **self._residency.methods,
        }
        _, answerer = await asyncio.get_running_loop().connect_accepted_socket(lambda: Answerer(methods), link)
        await answerer.wait_closed()
        for request, holder in permits.items():
            self._ledger.charge(holder, Charge(request=request, permit="free"))


class KeptLedger(SharedLedger):
    """The keeper's ledger, as a worker uses it."""

    def __init__(self, link: Channel) -> None:
        self._link = link

    async def charge(self, holder: Limits, charge: Charge) -> Balance | None:
        with suppress(ConnectionError):
            balance: Balance = await self._link.call("charge", holder, charge, cancellable=False)
            return balance
        return None


class KeptStore:
    """The keeper's store, as a worker uses it."""

    def __init__(self, link: Channel) -> None:
        self._link = link

    async def get(self, owner: str, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        return list(await self._call("get", owner, names, renew))

    async def put(self, owner: str, name: str, value: bytes, needs: Sequence[str] = ()) -> bool:
        with suppress(ConnectionError):
            return bool(await self._link.call("put", owner, name, value, needs, cancellable=False))
        return False

    async def delete(self, owner: str, name: str) -> bool:
        return bool(await self._call("delete", owner, name))

    async def close(self) -> None:
        """The link is its worker's to close."""

    async def _call(self, name: str, *args: object) -> Any:
        try:
            return await self._link.call(name, *args, cancellable=False)
        except ConnectionError:
            raise store_unavailable(retry_after=1) from None
