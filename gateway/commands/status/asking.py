"""Asks a gateway for its status, once or again and again."""

import asyncio
import sys

import aiohttp
import msgspec
from yarl import URL

from tokenway.gateway.commands.status.tables import describe, printable
from tokenway.gateway.dialects.shared.errors import ErrorReply
from tokenway.gateway.edge.api.status_reply import StatusReply
from tokenway.gateway.errors import ConfigError

WATCH_SECONDS = 1.0
TIMEOUT_SECONDS = 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


class _UnavailableError(ConfigError):
    """The gateway may be restarting, so a watch goes on."""


async def show(base_url: str, key: str, *, as_json: bool, watch: bool) -> None:
    url, headers = _status_url(base_url), _key_header(key)
    timeout = aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as http:
        if watch:
            await _watch(http, url, as_json=as_json)
        else:
            print(await _report(http, url, as_json=as_json), flush=True)


async def _watch(http: aiohttp.ClientSession, url: URL, *, as_json: bool) -> None:
    lead = "" if as_json else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    while True:
        try:
            print(lead + await _report(http, url, as_json=as_json), flush=True)
        except _UnavailableError as error:
            print(lead, end="", flush=True)
            print(f"tokenway: {error}", file=sys.stderr)
        await asyncio.sleep(WATCH_SECONDS)


async def _report(http: aiohttp.ClientSession, url: URL, *, as_json: bool) -> str:
    try:
        async with http.get(url, allow_redirects=False) as reply:
            body = await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _UnavailableError(f"{url} cannot be reached: {printable(str(error)) or 'timed out'}") from None
    if reply.status != 200:
        raise (_UnavailableError if reply.status >= 500 else ConfigError)(_refusal(reply, body))
    try:
        status = msgspec.json.decode(body, type=StatusReply)
    except ValueError:
        raise ConfigError(f"{url} did not answer with a status: is it a tokenway gateway?") from None
    return body.decode() if as_json else describe(status)


def _refusal(reply: aiohttp.ClientResponse, body: bytes) -> str:
    try:
        cause = printable(msgspec.json.decode(body, type=ErrorReply).error.message)
    except ValueError:  # a proxy's page
        cause = printable(reply.reason or "")
    remedy = ". Give an admin key with --api-key or $TOKENWAY_API_KEY" if reply.status in (401, 403) else ""
    return f"{reply.url} answered {reply.status}: {cause}{remedy}"


def _status_url(given: str) -> URL:
    """A client's base URL will do, and so will HOST:PORT."""
    try:
        url = URL(given if "://" in given else f"http://{given}")
    except ValueError as error:
        raise ConfigError(f"URL: {printable(str(error))}") from None
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
        raise ConfigError("URL: it must have the form http://HOST:PORT or https://HOST/PATH")
    base = url.path.rstrip("/").removesuffix("/status").removesuffix("/v1")
    return url.with_path(f"{base}/status")


def _key_header(key: str) -> dict[str, str]:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("--api-key or $TOKENWAY_API_KEY: it holds a character that no key has")
    return {"authorization": f"Bearer {key}"} if key else {}
