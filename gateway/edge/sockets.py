"""Takes the port before a model loads, so that a busy one is found at once. Nothing listens until there is a model."""

import asyncio
import errno
import fcntl
import resource
import socket
import sys
import termios
from contextlib import suppress
from ipaddress import ip_address

from tokenway.gateway.errors import ConfigError


def bind(host: str, port: int, *, flag: str = "--port", shared: bool = False) -> socket.socket:
    """The kernel spreads connections over the `shared` sockets of a port."""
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
    """Two gateways that load at the same time can both have taken the port."""
    try:
        sock.listen()
    except OSError:
        raise _busy(sock.getsockname()[1], flag) from None


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def _busy(port: int, flag: str) -> ConfigError:
    return ConfigError(f"port {port} is in use: stop what is on it, or choose another with {flag}")


def allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no hard limit, and then refuses it
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def drop_stalled_peers(listener: socket.socket, seconds: float) -> None:
    """Closing a connection waits for its unsent bytes. Have the kernel give up on a peer that takes none."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


def unacknowledged_bytes(transport: asyncio.Transport) -> int:
    """What the kernel has taken and the peer has not. 0 where the kernel does not say, as on macOS."""
    with suppress(OSError, ValueError):
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)
    return 0
