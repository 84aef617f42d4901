"""Follows the config file: on a change, and on SIGHUP."""

import asyncio
import signal
from contextlib import suppress

from tokenway.gateway.config import ConfigFile, check_models
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.last_good import InForce, LastGood
from tokenway.gateway.edge.telemetry.logs import log
from tokenway.gateway.errors import ConfigError

POLL_SECONDS = 1.0
SETTLE_SECONDS = 0.2


async def follow(file: ConfigFile, gateway: Gateway, last_good: LastGood | None, *, at_once: bool) -> None:
    def remember() -> None:
        if last_good:
            models = [model.settings for model in gateway.catalog.models.values()]
            last_good.save(InForce(gateway.config, models, not gateway.keyring.is_open, file.key_entries))

    asked = asyncio.Event()
    if at_once:
        asked.set()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    updating: asyncio.Task[None] | None = None
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(asked.wait(), POLL_SECONDS)
        if asked.is_set() or file.changed():
            asked.clear()
            is_taken = await _apply(file, gateway)
            remember()
            if is_taken:
                if updating:
                    updating.cancel()
                # A model may take an hour to download, and the next edit may withdraw a key.
                updating = asyncio.create_task(_update_models(file, gateway))
                updating.add_done_callback(lambda _: remember())


async def _apply(file: ConfigFile, gateway: Gateway) -> bool:
    try:
        config = await asyncio.to_thread(file.read)
        await asyncio.to_thread(check_models, config.models)
        if not await _has_settled(file):
            return False
        gateway.apply(config)
    except Exception as error:
        keys_left = await asyncio.to_thread(file.keys_left, gateway.config)
        if not await _has_settled(file):
            return False
        gateway.withdraw(keys_left)
        # The error may quote the file, and so a secret, which the status must not hold.
        gateway.reloaded(taken=False, summary="rejected, so the old config stays in force. The log names the fault")
        log.error("the old config stays in force: %s", error, exc_info=not isinstance(error, ConfigError))
        return False
    return True


async def _has_settled(file: ConfigFile) -> bool:
    """Whether it is still as it was read. A file that is half written would revoke the keys in its other half."""
    await asyncio.sleep(SETTLE_SECONDS)
    return not file.changed()


async def _update_models(file: ConfigFile, gateway: Gateway) -> None:
    failures = await gateway.catalog.update(gateway.config.models)
    partly = f"taken, except for {', '.join(failures)}, which could not be loaded. The log names the fault"
    gateway.reloaded(taken=not failures, summary=partly if failures else "taken")
    for name, error in failures.items():
        bug = None if isinstance(error, ConfigError) else error
        log.error("the old config stays in force for the model %s: %s", name, error, exc_info=bug)
    if not failures:
        log.info("reloaded %s", file.path)
