"""Takes the port before a model loads, so that a busy one is found at once. Nothing listens until there is a model."""

import errno
import resource
import socket
from contextlib import suppress
from ipaddress import ip_address

from tokenway.gateway.errors import ConfigError


def bind(host: str, port: int, *, flag: str = "--port", shared: bool = False) -> socket.socket:
    """Takes a port, which `flag` has set. The kernel spreads connections over all the `shared` sockets of a port."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            raise _busy(port, flag) from None
        raise ConfigError(f"cannot listen on {host}:{port} ({error.strerror}): check --host and {flag}") from None
    return sock


def listen(sock: socket.socket, flag: str) -> None:
    """Starts to take connections. It can fail, since two gateways that load at the same time can both take a port."""
    try:
        sock.listen()
    except OSError:
        raise _busy(sock.getsockname()[1], flag) from None


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def _busy(port: int, flag: str) -> ConfigError:
    return ConfigError(f"port {port} is in use: stop what is on it, or choose another with {flag}")


def allow_many_connections() -> None:
    """Raises the limit on descriptors as far as it goes. Each stream takes two, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no hard limit, and then refuses it
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def drop_stalled_peers(listener: socket.socket, seconds: float) -> None:
    """Has the kernel give up on a peer that takes no bytes, or closing its connection would wait for ever."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
