"""The one owner of an API request's reply: its id, its key and limits, its stream, its errors and its record."""

import asyncio
import re
import string
import time
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from os import urandom
from typing import Any
from urllib.parse import parse_qsl, quote

from starlette.types import Scope

from tokenway.gateway.adjustments import Adjustment, recording, summarize
from tokenway.gateway.config import KeySettings
from tokenway.gateway.core import Caller, Generation
from tokenway.gateway.core.work import INLINE_BYTES, INLINE_ENTRIES
from tokenway.gateway.dialects.responses import ResponsesBody, overflow_stream
from tokenway.gateway.dialects.shared.decoding import decode
from tokenway.gateway.dialects.shared.errors import HttpError, as_http
from tokenway.gateway.dialects.shared.pieces import PIECE_VALUES, encode_in_pieces, estimate_values
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.access import Grant, Holding, presented_key
from tokenway.gateway.edge.access.keys import ANONYMOUS, unauthorized
from tokenway.gateway.edge.access.memory import structure_bytes
from tokenway.gateway.edge.exchange import ClientGoneError, Exchange
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.listings import Lookup
from tokenway.gateway.edge.routes import GetRoute, PostRoute
from tokenway.gateway.edge.telemetry.logs import log
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.errors import ApiError, NotFoundError
from tokenway.gateway.events import PromptScores
from tokenway.gateway.operations import Prepared, Stream
from tokenway.gateway.storage import ResponseStore

_PIECE_BYTES = 256 * 1024
_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_HEADER_SIGNS = string.punctuation.replace("%", "")


class Responder:
    def __init__(self, gateway: Gateway, route: GetRoute | PostRoute, exchange: Exchange, scope: Scope) -> None:
        self._gateway, self._route, self._exchange, self._scope = gateway, route, exchange, scope
        given = exchange.header(b"x-request-id")
        request_id = exchange.headers["x-request-id"] = given if _PLAIN_ID.fullmatch(given) else urandom(12).hex()
        self._record = Record(request_id=request_id, route=route.name, started=time.monotonic())
        self._engine_headers = {"x-request-id": request_id}
        if _TRACEPARENT.fullmatch(parent := exchange.header(b"traceparent")):
            self._engine_headers["traceparent"] = parent
        if gateway.spans:
            self._engine_headers |= gateway.spans.began(self._record, scope)
        self._cache_salt = ""
        self._allowed_models: Sequence[str] | None = None  # a reload may narrow them while the body arrives
        self._body: object = None
        self._prepared: Prepared | None = None
        self._adjustments: list[Adjustment] = []
        self._adjustments_seen = 0  # how many there were when the client was last told of them
        self._fields_named: list[str] = []  # to the client, as adjusted
        self._revocation: HttpError | None = None
        exchange.late_headers = self._late_headers

    async def respond(self) -> None:
        try:
            try:
                await self._serve()
            except (Exception, asyncio.CancelledError) as error:
                await self._fail(self._as_http(error))
        except (ClientGoneError, asyncio.CancelledError):
            self._record.status = 499
        finally:
            self._exchange.close()
            self._exchange.late_headers = dict  # ends a cycle, which would keep the request until the next collection
            self._record.ended, self._record.adjustments = time.monotonic(), self._adjusted()
            self._gateway.finished(self._record)

    async def _serve(self) -> None:
        gateway, route, exchange = self._gateway, self._route, self._exchange
        key = gateway.keyring.identify(presented_key(exchange.header(b"authorization"), exchange.header(b"x-api-key")))
        self._record.key = key.name
        self._cache_salt, self._allowed_models = gateway.keyring.cache_salt(key), key.models
        holding = Holding(gateway.memory, key.name, gateway.config.clients.max_memory_per_key)
        recheck = partial(self._end_if_revoked, key)
        gateway.on_new_keys.add(recheck)
        try:
            if isinstance(route, GetRoute):
                await self._look_up(route, key, holding)
            else:
                await self._answer(route, key, holding)
        finally:
            gateway.on_new_keys.discard(recheck)
            gateway.heap.freed(holding.size)
            holding.resize(0)

    def _end_if_revoked(self, key: KeySettings) -> None:
        """The keys have changed. The request ends if its key is gone, or has lost the model that it is using."""
        if key is ANONYMOUS or self._revocation:
            return
        gateway = self._gateway
        successor = gateway.keyring.successor(key)
        self._allowed_models = successor.models if successor else ()
        names = next((model.names for model in gateway.config.models if model.name == self._record.model), None)
        if successor is None:
            self._revocation = unauthorized("the API key has been revoked")
        elif names and successor.models is not None and set(names).isdisjoint(successor.models):
            message = "model: this key may no longer use it"
            self._revocation = as_http(NotFoundError(message, param="model", code="model_not_found"))
        if self._revocation:
            self._exchange.interrupt()

    async def _look_up(self, route: GetRoute, key: KeySettings, holding: Holding) -> None:
        gateway, exchange = self._gateway, self._exchange
        parameters = dict(parse_qsl(self._scope["query_string"].decode("latin-1"))) | self._scope["path_params"]
        lookup = Lookup(gateway, key, ResponseStore(gateway.store, key.name, holding.add), parameters)
        grant = await gateway.limiter.admit(key) if route.metered else Grant(None, key, "")
        exchange.headers |= grant.headers
        try:
            reply = await route.listing(lookup)
        finally:
            await grant.release(0)
        await exchange.reply(_in_pieces(encode(reply)))
        self._record.is_poll = route.polled

    async def _answer(self, route: PostRoute, key: KeySettings, holding: Holding) -> None:
        gateway, exchange = self._gateway, self._exchange
        grant = await gateway.limiter.admit(key)
        charged = 0
        try:
            with recording(strict=gateway.config.clients.strict) as self._adjustments:
                ending = await self._run(route, key, grant, holding)
        finally:  # before the reply ends, so that the client's next request finds the key's slot free
            if self._prepared and (work := self._prepared.work):
                self._record.note(work)
                charged = work.charged_tokens if key.tokens_per_minute else 0
            await grant.release(charged)
        if exchange.streams:
            await exchange.write(ending[0], last=True)
        else:
            await exchange.reply(ending)

    async def _run(self, route: PostRoute, key: KeySettings, grant: Grant, holding: Holding) -> list[bytes]:
        """Returns the whole reply in pieces, or the end of its stream."""
        exchange = self._exchange
        exchange.headers |= grant.headers
        raw = await exchange.body(key.name, holding)
        caller = Caller(
            key.name, self._engine_headers, len(raw), reads_json=True, cache_salt=self._cache_salt, memory=holding
        )
        body, size = await caller.compute(_decode_and_weigh, raw, route.body)
        holding.add(size)
        self._body = body
        model = self._gateway.catalog.find(body.model or None, self._allowed_models)
        self._record.model = model.name
        with model.fleet.in_use():
            store = [ResponseStore(self._gateway.store, key.name, holding.add)] if route.stores else []
            prepared = self._prepared = await route.operation(body, model, caller, *store)
            if work := prepared.work:
                await holding.cover(work, model.fleet.settings.queue.timeout)
                await grant.reserve(work.known_tokens)
                exchange.headers |= grant.headers
            if prepared.stream:
                # In a task of its own, so that a token resumes none of the dozen coroutines that lead here.
                return [await asyncio.create_task(self._stream(prepared.stream, caller))]
            reply = await prepared.reply()
        if len(raw) > INLINE_BYTES or (work and work.entries > INLINE_ENTRIES):
            pieces = await _encode_large(reply, caller)
            holding.resize(max(holding.size, sum(map(len, pieces))))
            return pieces
        return [encode(reply)]

    async def _stream(self, stream: Stream, caller: Caller) -> bytes:
        """Returns its end."""
        exchange, generation, write = self._exchange, stream.generation, stream.writer.stream
        scores_much = generation.entries > INLINE_ENTRIES
        exchange.keep_alive()
        async with aclosing(generation.events()) as events:
            async for event in events:
                is_large = scores_much and type(event) is PromptScores
                data = await caller.offload(write, event) if is_large else write(event)
                if data and exchange.started and len(self._adjustments) != self._adjustments_seen:
                    data = self._with_late_adjustments(data)
                if data and not exchange.write_at_once(data):
                    await exchange.write(data)
        return await stream.closing()

    def _adjusted(self) -> list[Adjustment]:
        if not self._adjustments:
            return []
        return summarize(self._adjustments, self._prepared.field_names if self._prepared else {})

    def _newly_adjusted(self) -> list[str]:
        """The adjusted fields that the client has not been told of. From now on it counts as told."""
        fields = dict.fromkeys(each.field for each in self._adjusted())
        new = [field for field in fields if field not in self._fields_named]
        self._fields_named += new
        self._adjustments_seen = len(self._adjustments)
        return new

    def _with_late_adjustments(self, events: bytes) -> bytes:
        """The headers have gone, so the first of these events names the fields, in every dialect alike."""
        if fields := self._newly_adjusted():
            return events.replace(b"data: {", b'data: {"tokenway_adjusted":%b,' % encode(fields), 1)
        return events

    def _late_headers(self) -> dict[str, str]:
        headers = {}
        if self._adjustments:
            headers["x-tokenway-adjusted"] = ", ".join(self._newly_adjusted())
        if checkpoint := self._checkpoint():
            headers["x-tokenway-checkpoint"] = quote(checkpoint, safe=_HEADER_SIGNS)
        return headers

    def _checkpoint(self) -> str:
        work = self._prepared.work if self._prepared else None
        # A keep-alive comment may begin a stream that has no token yet, and can still move to any checkpoint.
        if work is None or (self._exchange.streams and isinstance(work, Generation) and not work.first_token_at):
            return ""
        return work.placement.checkpoint

    async def _fail(self, error: HttpError) -> None:
        self._record.status, self._record.code = error.status, error.code
        if self._exchange.started and self._prepared and self._prepared.stream:
            await self._exchange.write(self._prepared.stream.writer.failure(error), last=True)
        elif error.code == "context_length_exceeded" and (body := self._streaming_codex_body()):
            await self._exchange.write(overflow_stream(body, self._record.model or "", error), last=True)
        else:
            self._exchange.headers |= error.headers
            await self._exchange.reply([encode(self._route.error(error))], error.status)

    def _streaming_codex_body(self) -> ResponsesBody | None:
        client = self._exchange.header(b"originator") + self._exchange.header(b"user-agent")
        body = self._body
        return body if isinstance(body, ResponsesBody) and body.stream and "codex" in client.lower() else None

    def _as_http(self, error: BaseException) -> HttpError:
        if self._exchange.gone or self._exchange.replied:
            raise ClientGoneError
        if isinstance(error, ApiError):
            return as_http(error)
        if isinstance(error, asyncio.CancelledError):
            return self._revocation or HttpError(
                "the server is shutting down", 503, code="shutting_down", retry_after=1
            )
        log.exception("request %s met a bug", self._record.request_id)
        return HttpError(f"internal error: look for {self._record.request_id} in the server's log", 500)


def _decode_and_weigh(raw: bytes, body_type: type[Any]) -> tuple[Any, int]:
    return decode(raw, body_type), structure_bytes(raw)


def _in_pieces(reply: bytes) -> list[bytes]:
    """A reply stays on its key's account until the client has read all but its last piece."""
    return [reply[start : start + _PIECE_BYTES] for start in range(0, len(reply), _PIECE_BYTES)]


async def _encode_large(reply: object, caller: Caller) -> list[bytes]:
    if estimate_values(reply) <= PIECE_VALUES:
        return [encode(reply)]
    return await caller.offload(list, encode_in_pieces(reply))
