"""What a reply's transport buffers leaves in order, soon, and only while the client keeps up."""

import asyncio
from types import SimpleNamespace

from uvicorn.protocols.http.flow_control import FlowControl

from tokenway.gateway.edge.protocol.transport import ReplyTransport


class Socket(asyncio.Transport):
    def __init__(self):
        self.packets, self.closed = [], False
        self.reading = True

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def write(self, data):
        assert not self.closed
        self.packets.append(data)

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed


def transport_to(socket, *, joins_head_to_body=False, paused=False):
    return ReplyTransport(
        socket, SimpleNamespace(write_paused=paused), socket.close, joins_head_to_body=joins_head_to_body
    )


async def test_the_chunks_of_one_turn_leave_on_the_next():
    sockets = [Socket(), Socket()]
    first, second = map(transport_to, sockets)
    first.write_chunk(b"a")
    second.write_chunk(b"b" * 16)
    first.write_chunk(b"c")
    assert [socket.packets for socket in sockets] == [[], []]
    await asyncio.sleep(0)
    assert [socket.packets for socket in sockets] == [[b"1\r\na\r\n1\r\nc\r\n"], [b"10\r\n%b\r\n" % (b"b" * 16)]]


async def test_what_uvicorn_writes_follows_what_is_buffered():
    transport = transport_to(socket := Socket(), joins_head_to_body=True)
    transport.write(b"head")
    transport.write(b"first")
    transport.write_chunk(b"a")
    transport.write(b"end")
    transport.write_chunk(b"b")
    transport.close()
    await asyncio.sleep(0)
    assert socket.packets == [b"headfirst", b"1\r\na\r\nend", b"1\r\nb\r\n"]


async def test_a_client_that_has_left_holds_up_no_other():
    gone, other = Socket(), Socket()
    transport_to(gone).write_chunk(b"a")
    transport_to(other).write_chunk(b"b")
    gone.close()
    await asyncio.sleep(0)
    assert (gone.packets, other.packets) == ([], [b"1\r\nb\r\n"])


def test_a_socket_that_a_large_body_paused_is_read_again_to_see_its_client_leave():
    flow = FlowControl(socket := Socket())
    flow.pause_reading()
    ReplyTransport(socket, flow, socket.close, joins_head_to_body=True).watch(lambda: None)
    assert socket.reading


async def test_little_is_buffered_and_a_client_that_is_behind_makes_its_writer_wait():
    assert transport_to(Socket(), paused=True).flow.write_paused
    transport = transport_to(socket := Socket())
    for _ in range(16):
        assert socket.packets == []
        transport.write_chunk(b"a" * 1024)
    assert len(socket.packets) == 1
    await asyncio.sleep(0)


def test_bytes_that_were_sent_ahead_are_not_sent_again():
    transport = transport_to(socket := Socket())
    for _ in range(20):
        transport.send_ahead()
    transport.write(b"HTTP/1.1 200 OK")
    transport.write(b"HTTP")
    assert b"".join(socket.packets) == b"HTTP/1.1 200 OKHTTP"
