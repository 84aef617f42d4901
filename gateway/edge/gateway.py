"""The state of one gateway process, and changing it without disturbing a request."""

import asyncio
import time
from contextlib import suppress

from tokenway.gateway.config import Config
from tokenway.gateway.core import Catalog
from tokenway.gateway.edge.access import Keyring, Limiter, MemoryAccounts
from tokenway.gateway.edge.heap import Heap
from tokenway.gateway.edge.status_reply import Reload
from tokenway.gateway.edge.telemetry.key_use import KeyUse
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
        self.workers = config.server.workers  # a reload changes `config`, and not this
        self.last_reload: Reload | None = None
        self.key_use: dict[str, KeyUse] = {}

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

    def reloaded(self, *, taken: bool, summary: str) -> None:
        self.metrics.reloaded(accepted=taken)
        self.last_reload = Reload(int(time.time()), taken, summary)

    def finished(self, record: Record) -> None:
        if self.spans:
            self.spans.finished(record)
        if record.is_poll:
            return
        record.request = None  # the record waits to be counted, and a request may be megabytes
        self.metrics.finished(record)
        self.logs.request(record)
        if record.key:
            if record.key not in self.key_use:
                self.key_use[record.key] = KeyUse(record.key)
            self.key_use[record.key].add(record)

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self.catalog.close()
        self.metrics.count_finished()
        await self.limiter.close()
        if self.store:
            await self.store.close()
        if self.spans:
            await asyncio.to_thread(self.spans.close)
