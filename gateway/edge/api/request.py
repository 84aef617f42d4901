"""The incoming half of an HTTP exchange, on plain ASGI."""

import asyncio
from urllib.parse import parse_qsl

from starlette.types import Message, Receive, Scope

from tokenway.gateway.access import Caller
from tokenway.gateway.access.memory import BYTES_PER_BODY_BYTE
from tokenway.gateway.config.settings import ClientSettings
from tokenway.gateway.edge.api.compression import decompress
from tokenway.gateway.edge.protocol.transport import ReplyTransport
from tokenway.gateway.http_errors import HttpError


class ClientGoneError(Exception):
    """The client has left, so nothing more can be sent to it."""


class HttpRequest:
    """One request: its headers, which have come, and its body, which may still be on its way."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.scope = scope
        self._receive = receive
        self._headers: dict[bytes, bytes] = dict(scope["headers"])

    def header(self, name: str) -> str:
        """Gives a header by its name in lower case. One that is absent is empty."""
        return self._headers.get(name.encode(), b"").decode("latin-1")

    @property
    def secret(self) -> str:
        """The key that it shows, in OpenAI's way or else in Anthropic's."""
        scheme, _, credentials = self.header("authorization").partition(" ")
        bearer = credentials.strip() if scheme.lower() == "bearer" else ""
        return bearer or self.header("x-api-key")

    @property
    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.scope["query_string"].decode("latin-1"))

    @property
    def parameters(self) -> dict[str, str]:
        """Those of its query and of its path."""
        return {**dict(self.query), **self.scope["path_params"]}

    async def body(self, caller: Caller, settings: ClientSettings) -> bytes:
        """Reads the body and unpacks it. It is charged to the caller's memory as it comes."""
        limit = settings.max_body_bytes
        if int(self.header("content-length") or 0) > limit:
            raise _too_large("the body", limit)
        parts = []
        size = 0
        has_more = True
        while has_more:
            message = await self._next_part(settings.stall_timeout)
            parts.append(message["body"])
            size += len(message["body"])
            caller.memory.add(len(message["body"]) * BYTES_PER_BODY_BYTE)
            if size > limit:
                raise _too_large("the body", limit)
            has_more = message.get("more_body", False)
        body = b"".join(parts)

        encoding = self.header("content-encoding").strip().lower()
        if encoding in ("", "identity"):
            return body
        unpacked = await caller.offload(decompress, body, encoding, limit + 1)
        if len(unpacked) > limit:
            raise _too_large("the unpacked body", limit)
        caller.memory.add(len(unpacked) * BYTES_PER_BODY_BYTE)
        return unpacked

    async def _next_part(self, patience: float) -> Message:
        if ReplyTransport.of(self.scope).has_body:
            message = await self._receive()
        else:
            try:
                async with asyncio.timeout(patience):
                    message = await self._receive()
            except TimeoutError:
                raise HttpError("the body stopped arriving", 408, headers={"connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        return message


def _too_large(what: str, limit: int) -> HttpError:
    return HttpError(f"{what} is larger than the limit of {limit} bytes", 413, code="body_too_large")
