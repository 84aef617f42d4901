"""What a request's line holds back leaves in order, soon, and only while the client keeps up."""

import asyncio
from types import SimpleNamespace

from uvicorn.protocols.http.flow_control import FlowControl

from tokenway.gateway.edge.line import Line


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


def line_to(socket, *, holds_head=False, paused=False):
    return Line(socket, SimpleNamespace(write_paused=paused), socket.close, holds_head=holds_head)


async def test_the_chunks_of_one_turn_leave_on_the_next():
    sockets = [Socket(), Socket()]
    first, second = map(line_to, sockets)
    assert all([first.write_chunk(b"a"), second.write_chunk(b"b" * 16), first.write_chunk(b"c")])
    assert [socket.packets for socket in sockets] == [[], []]
    await asyncio.sleep(0)
    assert [socket.packets for socket in sockets] == [[b"1\r\na\r\n1\r\nc\r\n"], [b"10\r\n%b\r\n" % (b"b" * 16)]]


async def test_what_uvicorn_writes_follows_what_is_held():
    line = line_to(socket := Socket(), holds_head=True)
    line.write(b"head")
    line.write(b"first")
    line.write_chunk(b"a")
    line.write(b"end")
    line.write_chunk(b"b")
    line.close()
    await asyncio.sleep(0)
    assert socket.packets == [b"headfirst", b"1\r\na\r\nend", b"1\r\nb\r\n"]


async def test_a_client_that_has_left_holds_up_no_other():
    gone, other = Socket(), Socket()
    line_to(gone).write_chunk(b"a")
    line_to(other).write_chunk(b"b")
    gone.close()
    await asyncio.sleep(0)
    assert (gone.packets, other.packets) == ([], [b"1\r\nb\r\n"])


def test_a_socket_that_a_large_body_paused_is_read_again_to_see_its_client_leave():
    flow = FlowControl(socket := Socket())
    flow.pause_reading()
    Line(socket, flow, socket.close, holds_head=True).watch(lambda: None)
    assert socket.reading


async def test_little_is_held_and_nothing_for_a_client_that_is_behind():
    assert not line_to(Socket(), paused=True).write_chunk(b"a")
    line = line_to(Socket())
    assert sum(line.write_chunk(b"a" * 1024) for _ in range(1000)) == 16
    await asyncio.sleep(0)
