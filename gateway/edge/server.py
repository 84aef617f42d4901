"""The life of one serving process: load, listen, drain, exit."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager

import uvicorn
import uvloop
from msgspec import Struct
from msgspec.structs import replace
from starlette.types import ASGIApp

from tokenway.gateway.config import Config, ConfigFile
from tokenway.gateway.edge.access import OriginCheck
from tokenway.gateway.edge.app import create_app, create_metrics_app
from tokenway.gateway.edge.connections import Connection
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.heap import collect_less_often, use_one_malloc_arena
from tokenway.gateway.edge.keeper import KeeperLink
from tokenway.gateway.edge.last_good import InForce, LastGood
from tokenway.gateway.edge.reloading import follow
from tokenway.gateway.edge.sockets import allow_many_connections, drop_stalled_peers, is_loopback, listen

Announce = Callable[[Gateway], None]
# The event loop takes the GIL anew for each socket, and each time waits this long for a busy worker thread.
SWITCH_SECONDS = 0.0002


class Sockets(Struct, frozen=True):
    api: socket.socket
    metrics: socket.socket | None
    keeper: socket.socket | None  # with several workers: the link to their parent


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, gateway: Gateway, announce: Announce) -> None:
        settings = gateway.config.server
        config = _uvicorn_config(app, gateway)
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


class _MetricsServer(uvicorn.Server):
    """Apart from the API's, so that it answers until the last stream has drained."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _uvicorn_config(app: ASGIApp, gateway: Gateway) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=gateway.config.server.idle_timeout,
    )


def serve(
    config: Config,
    file: ConfigFile | None,
    sockets: Sockets,
    announce: Announce,
    last_good: LastGood | None,  # with several workers
) -> None:
    inherited = last_good and last_good.load()
    start = inherited or InForce(config, config.models, requires_key=bool(config.keys))
    if file and inherited:
        file.key_entries = inherited.key_entries
    origins = OriginCheck(config.server, on_loopback=is_loopback(sockets.api))

    async def main() -> None:
        sys.set_asyncgen_hooks(firstiter=None)  # the loop would list every generator, to close at exit; we close ours
        keeper = KeeperLink(*await asyncio.open_connection(sock=sockets.keeper)) if sockets.keeper else None
        gateway = Gateway(replace(start.config, server=config.server), keeper, requires_key=start.requires_key)
        async with aclosing(gateway):
            await gateway.catalog.open(start.models)
            collect_less_often()
            listen(sockets.api, "--port")
            chores = [
                asyncio.create_task(gateway.metrics.keep_sampling()),
                asyncio.create_task(gateway.heap.keep_tidy()),
            ]
            if sockets.metrics:
                listen(sockets.metrics, "--metrics-port")
                metrics_server = _MetricsServer(_uvicorn_config(create_metrics_app(gateway, origins), gateway))
                chores.append(asyncio.create_task(metrics_server.serve([sockets.metrics])))
            if file:
                chores.append(asyncio.create_task(follow(file, gateway, last_good, at_once=bool(inherited))))
            try:
                await _Server(create_app(gateway, origins), gateway, announce).serve([sockets.api])
            finally:
                for chore in chores:
                    chore.cancel()

    if file:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    sys.setswitchinterval(SWITCH_SECONDS)
    if all(model.is_remote for model in config.models):
        use_one_malloc_arena()
    allow_many_connections()
    drop_stalled_peers(sockets.api, config.clients.stall_timeout)
    uvloop.run(main())
