"""A gateway in this process. Lines go through the application that HTTP requests do, with no socket."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace
from starlette.types import Message

from tokenway.backends import EngineError
from tokenway.gateway.commands.batch.replies import Reply, read_reply
from tokenway.gateway.config import Config, LogSettings
from tokenway.gateway.config.settings import ClientSettings, ServerSettings
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.edge.app import create_app
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.storage import StorageSettings

_SERVER = ServerSettings(inspector=False, stored_responses=StorageSettings(enabled=False))
_CLIENTS = ClientSettings(max_memory_per_key=sys.maxsize)  # there is no other key, and a refusal wastes an answer
_LOG = LogSettings(level="warning", format="text")


class _Gateway(Gateway):
    def finished(self, record: Record) -> None:
        """The output takes the place of the request log and the metrics."""
        if self.spans:
            self.spans.finished(record)


class LocalTarget:
    def __init__(self, gateway: Gateway) -> None:
        self._app = create_app(gateway)
        self._fleets = [model.fleet for model in gateway.catalog.models.values()]

    @property
    def slots(self) -> int:
        """More than the engines have, so that a line is waiting whenever a slot comes free."""
        capacity = sum(replica.capacity for fleet in self._fleets for replica in fleet.replicas)
        return capacity + capacity // 4 + 1

    async def post(self, path: str, body: bytes) -> Reply:
        received = asyncio.Queue[Message]()
        received.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        await self._app(scope, received.get, send)
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # the application has made a 503 of it
        start, *parts = sent
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        return read_reply(start["status"], headers, b"".join(part["body"] for part in parts))


@asynccontextmanager
async def open_local(models: Sequence[ModelSettings], wanted: str | None) -> AsyncIterator[LocalTarget]:
    """Of `models`, only the one that is `wanted` is loaded, or all for None."""
    chosen = tuple(_with_endless_queue(model) for model in models if wanted is None or wanted in model.names)
    if not chosen:
        raise ConfigError(f"there is no model named {wanted!r}. Choose from: {', '.join(m.name for m in models)}")
    config = Config(version=1, models=chosen, server=_SERVER, clients=_CLIENTS, log=_LOG)
    async with aclosing(_Gateway(config)) as gateway:
        await gateway.catalog.open(chosen)
        if not gateway.ready:
            try:
                await gateway.catalog.find(chosen[0].name).fleet.reached()
            except EngineError as error:
                raise ConfigError(f"{chosen[0].name}: {error}") from None
        gc.freeze()  # what start-up made lives for good, and need not be scanned again
        yield LocalTarget(gateway)


def _with_endless_queue(model: ModelSettings) -> ModelSettings:
    """The batch is the only client, and bounds itself. A refusal would only waste the choices that had begun."""
    queue = replace(model.fleet.queue, size=sys.maxsize, timeout=86_400)
    return replace(model, fleet=replace(model.fleet, queue=queue))
