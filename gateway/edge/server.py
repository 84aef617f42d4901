"""The life of one serving process: load, listen, drain, exit."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager

import uvicorn
import uvloop

from tokenway.gateway.edge.app import create_app
from tokenway.gateway.edge.config import Config, ConfigFile
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.reloading import follow
from tokenway.gateway.edge.sockets import drop_stalled_peers

Announce = Callable[[Gateway], None]


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, announce: Announce) -> None:
        settings = gateway.config.server
        config = uvicorn.Config(
            create_app(gateway),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=settings.idle_timeout,
        )
        config.timeout_lame_duck, config.timeout_graceful_shutdown = settings.drain_delay, settings.grace_period  # type: ignore[assignment]
        super().__init__(config)
        self._gateway = gateway
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce(self._gateway)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again at the end, before the engines are closed."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        yield

    def _stop(self, number: int) -> None:
        if number == signal.SIGINT:  # someone at a terminal, with no load balancer to wait for
            self.config.timeout_lame_duck = 0
            self.force_exit = self.should_exit
        self._gateway.draining = self.should_exit = True


def serve(config: Config, file: ConfigFile | None, listener: socket.socket, announce: Announce) -> None:
    uvloop.run(_serve(config, file, listener, announce))


async def _serve(config: Config, file: ConfigFile | None, listener: socket.socket, announce: Announce) -> None:
    if file:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    drop_stalled_peers(listener, config.clients.stall_timeout)
    async with aclosing(Gateway(config)) as gateway:
        await gateway.start()
        gc.freeze()  # what start-up made lives for good, and need not be scanned again
        following = asyncio.create_task(follow(file, gateway)) if file else None
        try:
            await _Server(gateway, announce).serve([listener])
        finally:
            if following:
                following.cancel()
