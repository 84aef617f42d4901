"""Tells a client that has left from one that has only finished sending. Both show as the same end of file."""

import asyncio
import socket
from collections.abc import Callable
from itertools import count

LOOK_SECONDS = 0.05


async def close_if_gone(transport: asyncio.Transport, send_something: Callable[[], None]) -> None:
    """A client that has left answers any byte with a reset. Runs until it sees one, or is cancelled.

    Little can be sent ahead of a reply, and a proxy may swallow the first byte. So they go at growing intervals.
    """
    sock = transport.get_extra_info("socket")
    for look in count():
        if transport.is_closing():
            return
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
            return
        if look.bit_count() <= 1:
            send_something()
        await asyncio.sleep(LOOK_SECONDS)
