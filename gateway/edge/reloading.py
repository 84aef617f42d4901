"""Follows the config file: on a change, and on SIGHUP."""

import asyncio
import signal
from contextlib import suppress

from tokenway.gateway.config import ConfigFile
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.telemetry.logs import log
from tokenway.gateway.errors import ConfigError

POLL_SECONDS = 1.0
SETTLE_SECONDS = 0.2


async def follow(file: ConfigFile, gateway: Gateway) -> None:
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(asked.wait(), POLL_SECONDS)
        if asked.is_set() or file.changed():
            asked.clear()
            await _reload(file, gateway)


async def _reload(file: ConfigFile, gateway: Gateway) -> None:
    try:
        config = await asyncio.to_thread(file.read)
        # Half of a file that is being written may be valid, and lack the keys.
        await asyncio.sleep(SETTLE_SECONDS)
        if file.changed():
            return
        await gateway.reload(config)
    except Exception as error:
        gateway.metrics.reloaded(accepted=False)
        log.error("the old config stays in force: %s", error, exc_info=not isinstance(error, ConfigError))
    else:
        gateway.metrics.reloaded(accepted=True)
        log.info("reloaded %s", file.path)
