"""Keeps web pages from using a server that asks for no key.

Any page that the operator visits can post to it. A page whose own name is made to lead to loopback can also read
the replies, and only the `Host` header gives that away.
"""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from tokenway.gateway.config.settings import ServerSettings
from tokenway.gateway.dialects.shared.errors import HttpError


class OriginCheck:
    def __init__(self, settings: ServerSettings, *, on_loopback: bool) -> None:
        self._origins = settings.cors_origins
        self._names = {_name_in(host) for host in (*settings.allowed_hosts, settings.host)}
        self._checks_host = on_loopback and "*" not in self._names

    def refusal(self, headers: Mapping[bytes, bytes]) -> HttpError | None:
        """The 403 for a request with these headers, or None if it may pass."""
        host = headers.get(b"host", b"").decode("latin-1")
        origin = headers.get(b"origin", b"").decode("latin-1")
        if host and self._checks_host and not self._is_ours(_name_in(host)):
            remedy = "list it under `server.allowed_hosts`, or with --allowed-host"
            return HttpError(f"this server is not called {host!r:.200}: {remedy}", 403, code="host_not_allowed")
        is_own = origin.partition("://")[2].lower() == host.lower() != ""
        if origin and not (is_own or origin in self._origins or "*" in self._origins):
            remedy = "list it under `server.cors_origins`"
            return HttpError(f"pages from {origin!r:.200} may not call: {remedy}", 403, code="origin_not_allowed")
        return None

    def _is_ours(self, name: str) -> bool:
        if name in self._names or name == "localhost" or name.endswith(".localhost"):
            return True
        with suppress(ValueError):
            return ip_address(name).is_loopback
        return False


def _name_in(host: str) -> str:
    """Without its port, its brackets and a final dot, in lower case."""
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    return host
