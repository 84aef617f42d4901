"""Asks a gateway for its status, once or again and again."""

import sys
import time

import httpx
import msgspec

from tokenway.gateway.commands.status.tables import describe, printable
from tokenway.gateway.dialects.shared.errors import ErrorReply
from tokenway.gateway.edge.status_reply import StatusReply
from tokenway.gateway.errors import ConfigError

WATCH_SECONDS = 1.0
TIMEOUT_SECONDS = 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


class _UnavailableError(ConfigError):
    """The gateway may be restarting, so a watch goes on."""


def show(base_url: str, key: str, *, as_json: bool, watch: bool) -> None:
    url = _status_url(base_url)
    with httpx.Client(headers=_key_header(key), timeout=TIMEOUT_SECONDS) as http:
        if watch:
            _watch(http, url, as_json=as_json)
        else:
            print(_report(http, url, as_json=as_json), flush=True)


def _watch(http: httpx.Client, url: httpx.URL, *, as_json: bool) -> None:
    lead = "" if as_json else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    while True:
        try:
            print(lead + _report(http, url, as_json=as_json), flush=True)
        except _UnavailableError as error:
            print(lead, end="", flush=True)
            print(f"tokenway: {error}", file=sys.stderr)
        time.sleep(WATCH_SECONDS)


def _report(http: httpx.Client, url: httpx.URL, *, as_json: bool) -> str:
    try:
        reply = http.get(url)
    except httpx.HTTPError as error:
        raise _UnavailableError(f"{url} cannot be reached: {printable(str(error)) or 'timed out'}") from None
    if reply.status_code != 200:
        raise (_UnavailableError if reply.is_server_error else ConfigError)(_refusal(reply))
    try:
        status = msgspec.json.decode(reply.content, type=StatusReply)
    except ValueError:
        raise ConfigError(f"{url} did not answer with a status: is it a tokenway gateway?") from None
    return reply.text if as_json else describe(status)


def _refusal(reply: httpx.Response) -> str:
    try:
        cause = printable(msgspec.json.decode(reply.content, type=ErrorReply).error.message)
    except ValueError:  # a proxy's page
        cause = printable(reply.reason_phrase)
    remedy = ". Give an admin key with --api-key or $TOKENWAY_API_KEY" if reply.status_code in (401, 403) else ""
    return f"{reply.url} answered {reply.status_code}: {cause}{remedy}"


def _status_url(given: str) -> httpx.URL:
    """A client's base URL will do, and so will HOST:PORT."""
    try:
        url = httpx.URL(given if "://" in given else f"http://{given}")
    except httpx.InvalidURL as error:
        raise ConfigError(f"URL: {printable(str(error))}") from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or not 0 <= (url.port or 0) < 2**16:
        raise ConfigError("URL: it must have the form http://HOST:PORT or https://HOST/PATH")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/status").removesuffix("/v1") + "/status")


def _key_header(key: str) -> dict[str, str]:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("--api-key or $TOKENWAY_API_KEY: it holds a character that no key has")
    return {"authorization": f"Bearer {key}"} if key else {}
