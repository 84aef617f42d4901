"""The limits and the stored responses that workers share without a server: their parent process keeps them.

Each worker has a socket pair to the parent, which no other process can reach. A call is a pickled method name with
its arguments, and replies come in the order of the calls.
"""

import asyncio
import pickle
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from tokenway.gateway.access import KeySettings
from tokenway.gateway.access.ledger import Balance, Charge, LocalLedger, SharedLedger
from tokenway.gateway.storage import MemoryStore, StorageSettings, store_unavailable

_LENGTH_BYTES = 8


class Keeper:
    """The parent's side: one ledger and one store, and a task that answers each worker."""

    def __init__(self, settings: StorageSettings) -> None:
        self._store = MemoryStore(settings)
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
        await self._store.close()
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    async def _serve(self, link: socket.socket) -> None:
        """Answers one worker until it ends, and then frees the permits that its requests had."""
        permits: dict[str, KeySettings] = {}  # by request

        async def charge(key: KeySettings, charge: Charge) -> Balance:
            balance = self._ledger.charge(key, charge)
            if charge.permit == "take" and balance.shortage is None and key.max_concurrency:
                permits[charge.request] = key
            elif charge.permit == "free":
                permits.pop(charge.request, None)
            return balance

        methods: dict[str, Any] = {name: getattr(self._store, name) for name in ("get", "put", "delete")}
        methods["charge"] = charge
        reader, writer = await asyncio.open_connection(sock=link)
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                name, args, kwargs = await _receive(reader)
                _send(writer, await methods[name](*args, **kwargs))
                await writer.drain()
        for request, key in permits.items():
            self._ledger.charge(key, Charge(request=request, permit="free"))


class KeeperLink:
    """A worker's side. Calls may overlap, and each waits for the reply that has its place in the order."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._reading = asyncio.create_task(self._read(reader))

    async def call(self, name: str, *args: object, **kwargs: object) -> Any:
        """Calls one of the keeper's methods. Raises ConnectionError once the parent has gone."""
        if self._reading.done():
            raise ConnectionError
        reply: asyncio.Future[Any] = asyncio.Future()
        self._replies.append(reply)
        _send(self._writer, (name, args, kwargs))
        return await reply

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                result = await _receive(reader)
                reply = self._replies.popleft()
                if not reply.cancelled():
                    reply.set_result(result)
        for reply in self._replies:
            if not reply.cancelled():
                reply.set_exception(ConnectionError())


class KeptLedger(SharedLedger):
    """The keeper's ledger, as a worker uses it."""

    def __init__(self, link: KeeperLink) -> None:
        self._link = link

    async def charge(self, key: KeySettings, charge: Charge) -> Balance | None:
        with suppress(ConnectionError):
            balance: Balance = await self._link.call("charge", key, charge)
            return balance
        return None


class KeptStore:
    """The keeper's store, as a worker uses it."""

    def __init__(self, link: KeeperLink) -> None:
        self._link = link

    async def get(self, owner: str, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        return list(await self._call("get", owner, names, renew=renew))

    async def put(self, owner: str, name: str, value: bytes, needs: Sequence[str] = ()) -> bool:
        with suppress(ConnectionError):
            return bool(await self._link.call("put", owner, name, value, needs))
        return False

    async def delete(self, owner: str, name: str) -> bool:
        return bool(await self._call("delete", owner, name))

    async def close(self) -> None:
        """The link is its worker's to close."""

    async def _call(self, name: str, *args: object, **kwargs: object) -> Any:
        try:
            return await self._link.call(name, *args, **kwargs)
        except ConnectionError:
            raise store_unavailable(retry_after=1) from None


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])


async def _receive(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
