"""What happens around every API call: its id, its key and limits, its errors, and its record."""

import asyncio
import re
import secrets
import time

from starlette.types import Receive, Scope, Send

from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.access import Grant
from tokenway.gateway.edge.call import Call
from tokenway.gateway.edge.exchange import ClientGoneError, Exchange
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.routes import ApiRoute
from tokenway.gateway.edge.telemetry.logs import log
from tokenway.gateway.edge.telemetry.record import Record
from tokenway.gateway.errors import ApiError

_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Endpoint:
    def __init__(self, gateway: Gateway, route: ApiRoute) -> None:
        self._gateway = gateway
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        exchange = Exchange(scope, receive, send, gateway.config.clients)
        record = _open_record(exchange, self._route.name)
        if gateway.spans:
            gateway.spans.began(record, scope)
        gateway.requests.add(exchange.task)
        try:
            if error := await self._attempt(exchange, record, scope):
                record.status, record.code = error.status, error.code
                await exchange.fail(error, encode(self._route.error(error)))
        except (ClientGoneError, asyncio.CancelledError):
            record.status = 499
        finally:
            exchange.close()
            gateway.requests.discard(exchange.task)
            record.ended = time.monotonic()
            gateway.finished(record)

    async def _attempt(self, exchange: Exchange, record: Record, scope: Scope) -> ApiError | None:
        try:
            await self._serve(exchange, record, scope)
        except ApiError as error:
            return error.renamed(record.request.field_names) if record.request else error
        except ClientGoneError:
            raise
        except asyncio.CancelledError:
            if exchange.gone:
                raise
            return ApiError("the server is shutting down", status=503, code="shutting_down", retry_after=1)
        except Exception:
            log.exception("request %s met a bug", record.request_id)
            return ApiError(f"internal error: look for {record.request_id} in the server's log", status=500)
        return None

    async def _serve(self, exchange: Exchange, record: Record, scope: Scope) -> None:
        gateway = self._gateway
        key = gateway.keyring.identify(_presented_key(exchange))
        record.key = record.ticket.tenant = key.name
        # Listing models is free.
        grant = await gateway.limiter.admit(key) if self._route.body else Grant(None, key, "")
        try:
            exchange.headers |= grant.headers
            reply = await self._route.handler(Call(gateway, exchange, record, key, grant, scope))
        finally:
            await grant.release(record.usage.prompt_tokens + record.usage.completion_tokens)
        await (exchange.write(reply, last=True) if isinstance(reply, bytes) else exchange.reply(encode(reply)))


def _open_record(exchange: Exchange, route: str) -> Record:
    given = exchange.header(b"x-request-id")
    request_id = exchange.headers["x-request-id"] = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(12)
    record = Record(request_id=request_id, route=route, started=time.monotonic())
    record.engine_headers["x-request-id"] = request_id
    if _TRACEPARENT.fullmatch(parent := exchange.header(b"traceparent")):
        record.engine_headers["traceparent"] = parent
    return record


def _presented_key(exchange: Exchange) -> str:
    scheme, _, key = exchange.header(b"authorization").partition(" ")
    return (key.strip() if scheme.lower() == "bearer" else "") or exchange.header(b"x-api-key")
