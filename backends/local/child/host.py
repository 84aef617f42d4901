"""The program of an embedded engine's process. It runs one adapter, for each of the gateway's workers that connects."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

import uvloop

from tokenway.backends.channel import Answerer, Method
from tokenway.backends.interface import Backend, Capabilities, EngineSpec
from tokenway.backends.supervision.output import log_to_supervisor
from tokenway.backends.supervision.supervisor import LISTENER


class Host:
    """The adapter, which the first call of `connect` makes."""

    def __init__(self) -> None:
        self.methods: dict[str, Method] = {"connect": self._connect}
        self._backend: Backend | None = None

    async def _connect(self, create: Callable[[EngineSpec], Backend], spec: EngineSpec) -> Capabilities:
        if self._backend is None:
            self._backend = create(spec)
            self.methods |= {name: getattr(self._backend, name) for name in ("generate", "embed", "rerank", "probe")}
        return await self._backend.connect()


async def serve() -> None:
    listener = socket.socket(fileno=int(os.environ[LISTENER]))
    server = await asyncio.get_running_loop().create_unix_server(partial(Answerer, Host().methods), sock=listener)
    await server.serve_forever()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the gateway ends it, once its answers are finished
    # The bindings import their own chat library, which nothing here uses. It is 6% of a small model's cold start.
    sys.modules["llama_cpp.llama"] = ModuleType("llama_cpp.llama")
    log_to_supervisor()
    uvloop.run(serve())
