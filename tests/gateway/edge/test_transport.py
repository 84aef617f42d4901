"""What a reply's transport sends ahead, and what it does for a client that has left."""

import asyncio

from tokenway.gateway.edge.protocol.transport import ReplyTransport


class Socket(asyncio.Transport):
    def __init__(self):
        self.packets, self.closed = [], False

    def write(self, data):
        assert not self.closed
        self.packets.append(data)

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed


def test_bytes_that_were_sent_ahead_are_not_sent_again():
    transport = ReplyTransport(socket := Socket(), socket.close)
    for _ in range(20):
        transport.send_ahead()
    transport.write(b"HTTP/1.1 200 OK")
    transport.write(b"HTTP")
    assert b"".join(socket.packets) == b"HTTP/1.1 200 OKHTTP"


def test_nothing_is_written_to_a_client_that_has_left():
    transport = ReplyTransport(socket := Socket(), socket.close)
    socket.close()
    transport.write(b"a")
    assert socket.packets == []
