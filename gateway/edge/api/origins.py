"""Keeps web pages from using a server that asks for no key.

Any page that the operator visits can post to it. A page whose own name is made to lead to loopback can also read
the replies, and only the `Host` header gives that away.
"""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from tokenway.gateway.config.settings import ServerSettings
from tokenway.gateway.edge.api.request import HttpRequest
from tokenway.gateway.errors import ForbiddenError


class OriginCheck:
    """The pages that may call one server and, if it listens on loopback, the names that it may be called by."""

    def __init__(self, settings: ServerSettings, *, on_loopback: bool) -> None:
        self._origins = settings.cors_origins
        self._names = {_name_in(host) for host in (*settings.allowed_hosts, settings.host)}
        self._checks_host = on_loopback and "*" not in self._names

    def check(self, request: HttpRequest) -> None:
        """Raises ForbiddenError for a request that came under a foreign name, or from a foreign page."""
        host = request.header("host")
        if host and self._checks_host and not self._is_ours(_name_in(host)):
            remedy = "list it under `server.allowed_hosts`, or with --allowed-host"
            raise ForbiddenError(f"this server is not called {host!r:.200}: {remedy}", code="host_not_allowed")

        origin = request.header("origin")
        origins_host = origin.partition("://")[2]
        is_own_page = bool(host) and origins_host.lower() == host.lower()
        if origin and not (is_own_page or origin in self._origins or "*" in self._origins):
            remedy = "list it under `server.cors_origins`"
            raise ForbiddenError(f"pages from {origin!r:.200} may not call: {remedy}", code="origin_not_allowed")

    def _is_ours(self, name: str) -> bool:
        if name in self._names or name == "localhost" or name.endswith(".localhost"):
            return True
        with suppress(ValueError):
            return ip_address(name).is_loopback
        return False


def _name_in(host: str) -> str:
    """The name in a `Host` header: in lower case, and without a port, brackets or a final dot."""
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    return host
