"""An admitted request, as its handler sees it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from starlette.types import Scope

from tokenway.gateway.core.model import Model
from tokenway.gateway.dialects.shared.decoding import decode
from tokenway.gateway.edge.access import Grant, KeySettings
from tokenway.gateway.edge.exchange import Exchange
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Context, Prompt

P = ParamSpec("P")
T = TypeVar("T")
INLINE_BYTES = 8 * 1024  # a larger body is prepared on a worker thread, so that other streams keep flowing


class Call:
    def __init__(
        self, gateway: Gateway, exchange: Exchange, record: Record, key: KeySettings, grant: Grant, scope: Scope
    ) -> None:
        self.catalog = gateway.catalog
        self.exchange = exchange
        self.record = record
        self.key = key
        self.path_params: Mapping[str, str] = scope.get("path_params", {})
        self._grant = grant
        self._size = 0

    async def read(self, body_type: type[T]) -> T:
        raw = await self.exchange.body()
        self._size = len(raw)
        return decode(raw, body_type)

    async def prepare(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do work whose cost grows with the body."""
        if self._size > INLINE_BYTES:
            return await asyncio.to_thread(work, *args, **kwargs)
        return work(*args, **kwargs)

    def model(self, name: str | None, *, embeddings: bool | None = None) -> Model:
        model = self.catalog.find(name, self.key)
        self.record.model = model.name
        if embeddings is not None and model.embeddings != embeddings:
            cause = "is not an embedding model" if embeddings else "only makes embeddings: use /v1/embeddings"
            raise bad_field("model", f"{model.name} {cause}")
        return model

    def context(self, model: Model, prompts: Sequence[Prompt]) -> Context:
        return Context(secrets.token_hex(12), model.name, int(time.time()), prompts, model.tokenizer.spellings)

    async def reserve(self, tokens: int) -> None:
        await self._grant.reserve(tokens)
        self.exchange.headers |= self._grant.headers


Handler = Callable[[Call], Awaitable[object]]  # it returns the JSON reply, or the last bytes of its stream
