"""A gateway in this process. Lines go through the application that HTTP requests do, with no socket."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from starlette.types import Message

from tokenway.backends import EngineError
from tokenway.gateway.commands.batch.replies import Fingerprints, Reply, read_reply, with_only_model
from tokenway.gateway.config import Config, LogSettings
from tokenway.gateway.config.settings import ClientSettings, ServerSettings
from tokenway.gateway.core import ModelSettings, ServedModel
from tokenway.gateway.edge.access import OriginCheck
from tokenway.gateway.edge.app import create_app
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import Observer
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
        self._app = create_app(gateway, OriginCheck(_SERVER, on_loopback=False))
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


class LocalVenue:
    """Models to load here: of `models`, the one that is `wanted`, or all for None."""

    def __init__(self, models: Sequence[ModelSettings], wanted: str | None) -> None:
        self._models = tuple(model.with_endless_queue() for model in models if wanted is None or wanted in model.names)
        if not self._models:
            raise ConfigError(f"there is no model named {wanted!r}. Choose from: {', '.join(m.name for m in models)}")
        self._fingerprints: dict[str, str] = {}

    async def fingerprints(self) -> Fingerprints:
        """They are read once, as the models' files are."""
        if not self._fingerprints:
            for settings in self._models:
                model = await asyncio.to_thread(ServedModel, settings, Observer())
                self._fingerprints |= dict.fromkeys(settings.names, model.fingerprint)
        return with_only_model(self._fingerprints)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[LocalTarget]:
        config = Config(version=1, models=self._models, server=_SERVER, clients=_CLIENTS, log=_LOG)
        async with aclosing(_Gateway(config)) as gateway:
            await gateway.catalog.open(self._models)
            if not gateway.ready:
                name = self._models[0].name
                try:
                    await gateway.catalog.find(name).fleet.reached()
                except EngineError as error:
                    raise ConfigError(f"{name}: {error}") from None
            gc.freeze()  # what start-up made lives for good, and need not be scanned again
            yield LocalTarget(gateway)
