"""The state of one gateway process, and changing it without disturbing a request."""

import asyncio
from collections.abc import Set
from contextlib import suppress

from tokenway.gateway.config import Config
from tokenway.gateway.core.catalog import Catalog
from tokenway.gateway.edge.access import Keyring, Limiter
from tokenway.gateway.edge.telemetry.logs import Logs, log
from tokenway.gateway.edge.telemetry.metrics import Metrics
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.edge.telemetry.tracing import start_tracing
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import Pool

CLOSING_SECONDS = 5  # for requests that were cancelled at shutdown to let go of their engines


class Gateway:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.logs = Logs(config.log)
        self.metrics = Metrics(lambda: self.catalog.models)
        self.spans = start_tracing()
        self.keyring = Keyring(config.keys)
        self.limiter = Limiter(config.server.redis_url)
        self.catalog = Catalog()
        self.draining = False
        self.requests: set[asyncio.Task[object]] = set()
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return not self.draining and any(model.pool.ready for model in self.catalog.models)

    async def start(self) -> None:
        self.catalog = await self.catalog.updated(self.config.models, self.metrics)
        # A fresh engine can take long over its first request, and until then there would be only 503s to serve.
        while not self.ready and any(model.pool.connecting for model in self.catalog.models):
            await asyncio.sleep(0.05)
        errors = [(model.name, model.pool.setup_error) for model in self.catalog.models]
        if all(error for _, error in errors):
            raise ConfigError("{}: {}".format(*errors[0]))

    async def reload(self, config: Config) -> None:
        """If this raises, the old config is still in force."""
        keyring = Keyring(config.keys)
        catalog = await self.catalog.updated(config.models, self.metrics)
        retired = {model.pool for model in self.catalog.models} - {model.pool for model in catalog.models}
        if config.server != self.config.server:
            log.warning("the `server` section has changed, and takes effect at the next start")
        if self.config.keys and not config.keys:
            log.warning("the new config has no keys: anyone who can reach the server may use it")
        self.config, self.keyring, self.catalog = config, keyring, catalog
        self.logs.configure(config.log)
        task = asyncio.create_task(_retire(retired, set(self.requests)))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    def finished(self, record: Record) -> None:
        self.metrics.finished(record)
        self.logs.request(record)
        if self.spans:
            self.spans.finished(record)

    async def aclose(self) -> None:
        pools = {model.pool for model in self.catalog.models}
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await asyncio.gather(_retire(pools, set(self.requests)), *self._retiring)
        await self.limiter.close()
        if self.spans:
            await asyncio.to_thread(self.spans.close)


async def _retire(pools: Set[Pool], users: Set[asyncio.Task[object]]) -> None:
    """A request that began under the old config may not have reached its pool yet."""
    try:
        if pools and users:
            await asyncio.wait(users)
    finally:
        await asyncio.gather(*(pool.close() for pool in pools))
