"""The state of one gateway process, and changing it without disturbing a request."""

import asyncio
from contextlib import suppress

from tokenway.gateway.config import Config
from tokenway.gateway.core import Catalog
from tokenway.gateway.edge.access import Keyring, Limiter, MemoryAccounts
from tokenway.gateway.edge.heap import Heap
from tokenway.gateway.edge.telemetry.logs import Logs, log
from tokenway.gateway.edge.telemetry.metrics import Metrics
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.edge.telemetry.tracing import start_tracing
from tokenway.gateway.storage import open_store

CLOSING_SECONDS = 5  # for requests that were cancelled at shutdown to let go of their engines


class Gateway:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.logs = Logs(config.log)
        self.metrics = Metrics(lambda: self.catalog.models.values())
        self.spans = start_tracing()
        self.keyring = Keyring(config.keys)
        self.limiter = Limiter(config.server.redis_url)
        self.memory = MemoryAccounts()
        self.heap = Heap()
        self.store = open_store(config.server.stored_responses, config.server.redis_url)
        self.catalog: Catalog = Catalog(self.metrics)
        self.draining = False

    @property
    def ready(self) -> bool:
        return not self.draining and self.catalog.ready

    def apply(self, config: Config) -> None:
        """All of a new config but its models, at once. If this raises, nothing has changed."""
        keyring = Keyring(config.keys)
        if config.server != self.config.server:
            log.warning("the `server` section has changed, and takes effect at the next start")
        if self.config.keys and not config.keys:
            log.warning("the new config has no keys: anyone who can reach the server may use it")
        self.config, self.keyring = config, keyring
        self.logs.configure(config.log)

    def finished(self, record: Record) -> None:
        self.metrics.finished(record)
        self.logs.request(record)
        if self.spans:
            self.spans.finished(record)

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self.catalog.close()
        await self.limiter.close()
        if self.store:
            await self.store.close()
        if self.spans:
            await asyncio.to_thread(self.spans.close)
