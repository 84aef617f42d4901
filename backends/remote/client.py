"""A pool of connections to one engine.

Every token is read through this, at about 0.7 of aiohttp's CPU and an eighth of httpx's: `make bench ARGS=http-client`.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from time import monotonic
from urllib.parse import quote, urlsplit

import msgspec

from tokenway.backends.interface import EngineError, EngineSpec, OverloadedError, SetupError, UnreachableError
from tokenway.backends.overload import is_overload, lacks_descriptors, lag_free_timeout
from tokenway.backends.remote.connection import Connection

# uvicorn and llama-server drop a connection after 5 idle seconds, and a NAT may do so without a word.
IDLE_SECONDS = 4.0
MAX_REPLY_BYTES = 256 << 20
MAX_EVENT_BYTES = 32 << 20


class Client:
    def __init__(self, spec: EngineSpec) -> None:
        try:
            url = urlsplit(spec.url or "")
            self._port = url.port or (443 if url.scheme == "https" else 80)
            host = url.netloc.encode("idna").decode()
        except ValueError as error:
            raise SetupError(f"the engine's URL is malformed: {error}") from None
        if url.scheme not in ("http", "https") or not url.hostname or url.query or " " in host:
            raise SetupError("the engine's URL must have the form http://HOST:PORT or https://HOST:PORT/PATH")
        if "@" in host:
            raise SetupError("the engine's URL holds a user name: give its key as api_key")
        self._host = url.hostname
        self._address = spec.address or url.hostname
        self._connect_timeout = spec.connect_timeout
        self._is_secure = url.scheme == "https"
        self._ca_file = spec.ca_file
        self._prefix = quote(url.path.rstrip("/").removesuffix("/v1"), safe="/%:@")
        self._headers = f"host: {host}\r\ncontent-type: application/json\r\n"
        if api_key := (spec.api_key or "").strip():
            if not _is_header_text(api_key):
                raise SetupError("the engine's api_key must be printable ASCII")
            self._headers += f"authorization: Bearer {api_key}\r\n"
        self._idle: deque[tuple[float, Connection]] = deque()
        self._connections_made = 0

    async def send(self, path: str, body: object = None, headers: Mapping[str, str] = {}) -> Connection:
        """POST `body`, or GET if there is none. The caller releases the connection."""
        content = b"" if body is None else msgspec.json.encode(body)
        extra = "".join([f"{name}: {value}\r\n" for name, value in headers.items() if _is_header_text(name + value)])
        head = f"{'POST' if content else 'GET'} {self._prefix}{path} HTTP/1.1\r\n{self._headers}{extra}"
        request = f"{head}content-length: {len(content)}\r\n\r\n".encode() + content
        if not (connection := self._take_idle()):
            return await (await self._connect()).send(request)
        try:
            return await connection.send(request)
        except EngineError:
            # The engine may have closed it just as the request left.
            if connection.has_answered:
                raise
        try:
            return await (await self._connect()).send(request)
        except UnreachableError as error:
            raise EngineError(str(error)) from None  # the first try may have reached it, and killed it

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        try:
            return ssl.create_default_context(cafile=self._ca_file) if self._is_secure else None
        except OSError as error:
            if is_overload(error):
                raise
            raise SetupError(f"ca_file {self._ca_file} is not a readable PEM file: {error}") from None

    def _take_idle(self) -> Connection | None:
        oldest = monotonic() - IDLE_SECONDS
        while self._idle and self._idle[0][0] < oldest:
            self._idle.popleft()[1].close()
        while self._idle:
            if (connection := self._idle.pop()[1]).is_open:
                return connection
        return None

    async def _connect(self) -> Connection:
        made_before = self._connections_made
        try:
            async with lag_free_timeout(self._connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(lambda idle: self._idle.append((monotonic(), idle))),
                    self._address,
                    self._port,
                    ssl=self._tls,
                    server_hostname=self._host if self._tls else None,
                )
        except ssl.SSLCertVerificationError as error:
            raise SetupError(f"the engine's certificate is not trusted ({error.verify_message}): set ca_file") from None
        except OSError as error:
            cause = str(error) or f"no answer in {self._connect_timeout:g} s"
            # An engine that took other connections meanwhile is alive, and a burst has filled its listen backlog.
            is_crowded = isinstance(error, TimeoutError) and self._connections_made > made_before
            kind = OverloadedError if is_crowded or is_overload(error) or lacks_descriptors() else UnreachableError
            raise kind(f"cannot connect to {self._address}:{self._port}: {cause}") from None
        self._connections_made += 1
        return connection


def _is_header_text(text: str) -> bool:
    return text.isascii() and text.isprintable()


async def read_whole(response: Connection, limit: int = MAX_REPLY_BYTES) -> bytearray:
    body = bytearray()
    try:
        while data := await response.read():
            body += data
            if len(body) > limit:
                raise EngineError(f"the engine's reply is longer than {limit} bytes")
    finally:
        response.release()
    return body


class EventSplitter:
    """Cuts server-sent events out of a body. Both engines put each event on one `data:` line."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        if not self._rest and data.find(b"\n") == len(data) - 2 and data[:5] == b"data:" and data[-2:] == b"\n\n":
            return [data[5:-2]]  # one whole event, as most reads are
        lines = (self._rest + data).split(b"\n")
        self._rest = lines.pop()
        if len(self._rest) > MAX_EVENT_BYTES:
            raise EngineError(f"the engine sent an event longer than {MAX_EVENT_BYTES} bytes")
        return [line[5:] for line in lines if line[:5] == b"data:"]
