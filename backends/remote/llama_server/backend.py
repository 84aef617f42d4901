"""llama.cpp's own server."""

import logging
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any

from tokenway.backends.interface import Capabilities, EngineSpec, SetupError, Step, TokenRequest
from tokenway.backends.remote.engine import RemoteEngine
from tokenway.backends.remote.keywords import objections
from tokenway.backends.remote.llama_server import generation, schemas, wire
from tokenway.backends.remote.llama_server.privacy import WHAT_IS_LEFT
from tokenway.backends.remote.llama_server.server import Server

log = logging.getLogger(__name__)


def create(spec: EngineSpec) -> RemoteEngine:
    if spec.url is None:
        raise SetupError("llama-server needs its URL, as in --backend llama-server=http://HOST:8080")
    return LlamaServer(spec)


class LlamaServer(RemoteEngine):
    """One llama-server, which runs one model."""

    errors = wire.ERRORS

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._server = Server(self)
        log.info("%s", WHAT_IS_LEFT)

    async def inspect(self) -> Capabilities:
        return await self._server.inspect()

    def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        return generation.generate(self._server, request)

    def approximations(self, request: TokenRequest) -> Mapping[str, str]:
        sampling = request.sampling
        causes = {}
        if sampling.presence_penalty:
            causes["presence_penalty"] = "this model's engine counts the prompt's tokens too"
        if sampling.frequency_penalty and sampling.repetition_penalty != 1:
            causes["frequency_penalty"] = "this model's engine applies it only roughly beside `repetition_penalty`"
        return causes

    def unenforced_keywords(self, schema: Mapping[str, Any]) -> Collection[str]:
        return [objection.keyword for objection in objections(schema, schemas.RULES, self.alphabet)]
