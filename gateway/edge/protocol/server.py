"""uvicorn's server, with the gateway's own connections and its own way to stop."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from tokenway.gateway.config.settings import ServerSettings
from tokenway.gateway.edge.protocol.connection import Connection


class ApiServer(uvicorn.Server):
    """Serves until a signal comes. Then it takes requests for `drain_delay`, and lets them run for `grace_period`."""

    def __init__(
        self, app: ASGIApp, settings: ServerSettings, on_started: Callable[[], None], on_stopping: Callable[[], None]
    ) -> None:
        config = _config(app, settings)
        # uvicorn declares whole seconds, and takes any number.
        config.timeout_lame_duck = settings.drain_delay  # type: ignore[assignment]
        config.timeout_graceful_shutdown = settings.grace_period  # type: ignore[assignment]
        super().__init__(config)
        self._on_started = on_started
        self._on_stopping = on_stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_started()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Handles the signals to stop. uvicorn would raise them again at the end, before the engines are closed."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        yield

    def _stop(self, number: int) -> None:
        if number == signal.SIGINT:  # someone at a terminal, with no load balancer to wait for
            self.config.timeout_lame_duck = 0
            self.force_exit = self.should_exit  # the second one does not wait for requests either
        self.should_exit = True
        self._on_stopping()


class MetricsServer(uvicorn.Server):
    """Serves until it is cancelled. It takes no signal, so it answers until the API's last stream has drained."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        super().__init__(_config(app, settings))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _config(app: ASGIApp, settings: ServerSettings) -> uvicorn.Config:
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
        timeout_keep_alive=settings.idle_timeout,
    )
