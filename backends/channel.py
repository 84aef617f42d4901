"""Calls from one of the gateway's processes to another, over a socket that no stranger can reach.

A message is a pickle. Calls may overlap, and each has a number that its replies repeat.
"""

import asyncio
import pickle
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from itertools import count
from traceback import format_exception
from typing import Any, Self, cast

Method = Callable[..., Awaitable[object] | AsyncGenerator[Any, None]]
_LENGTH_BYTES = 8

# The kinds of message: plain numbers, since one goes with every token. The caller sends the first two.
_CALL = 1
_CANCEL = 2
_VALUE = 3  # one that a generator has yielded
_RESULT = 4  # the method has returned
_ERROR = 5  # it has raised


class _End(asyncio.Protocol):
    """Either end. The messages of one turn of the event loop leave in one write, and so wake the other end once."""

    def __init__(self) -> None:
        self._transport: asyncio.WriteTransport | None = None  # while the other end is there
        self._unsent: list[bytes] = []
        self._unread = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self._transport = None

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])
            if len(unread) < end:
                return
            message = pickle.loads(unread[_LENGTH_BYTES:end])
            del unread[:end]
            self._received(*message)

    def close(self) -> None:
        self._flush()
        if self._transport:
            self._transport.close()

    def _received(self, number: int, kind: int, value: Any) -> None:
        raise NotImplementedError

    def _send(self, number: int, kind: int, value: object) -> None:
        data = pickle.dumps((number, kind, value), pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += (len(data).to_bytes(_LENGTH_BYTES), data)

    def _flush(self) -> None:
        if self._unsent and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()


class Channel(_End):
    """The calling end. Once the other end has gone, every call raises ConnectionError."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()
        self._replies: dict[int, asyncio.Queue[tuple[int, Any]]] = {}  # by the number of their call

    @classmethod
    async def open(cls, path: str | None = None, *, sock: socket.socket | None = None) -> Self:
        _, channel = await asyncio.get_running_loop().create_unix_connection(cls, path, sock=sock)
        return channel

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    async def call(self, method: str, *args: object, cancellable: bool = True) -> Any:
        """Gives what a coroutine returns. Unless it is `cancellable`, it runs to its end even if the caller leaves."""
        number = self._begin(method, args)
        try:
            kind, result = await self._replies[number].get()
        except asyncio.CancelledError:
            if cancellable:
                self._send(number, _CANCEL, None)
            raise
        finally:
            del self._replies[number]
        if kind == _ERROR:
            raise result
        return result

    async def stream(self, method: str, *args: object) -> AsyncGenerator[Any, None]:
        """Yields what a generator yields. That stays open for no longer than this does."""
        number = self._begin(method, args)
        replies = self._replies[number]
        try:
            while True:
                kind, value = await replies.get()
                if kind == _ERROR:
                    raise value
                if kind == _RESULT:
                    return
                yield value
        finally:
            del self._replies[number]
            self._send(number, _CANCEL, None)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for replies in self._replies.values():
            replies.put_nowait((_ERROR, _gone()))

    def _begin(self, method: str, args: tuple[object, ...]) -> int:
        if not self.is_open:
            raise _gone()
        number = next(self._numbers)
        self._send(number, _CALL, (method, args))
        self._replies[number] = asyncio.Queue()
        return number

    def _received(self, number: int, kind: int, value: Any) -> None:
        if number in self._replies:
            self._replies[number].put_nowait((kind, value))


class Answerer(_End):
    """The end that runs the calls of one `Channel`. When that has gone, it cancels those that are left."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        super().__init__()
        self._methods = methods
        self._running: dict[int, asyncio.Task[None]] = {}
        self._has_lost_caller = asyncio.Event()

    async def wait_closed(self) -> None:
        """Returns once the caller has gone, and its calls have ended."""
        await self._has_lost_caller.wait()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._has_lost_caller.set()
        for number in self._running:
            self._cancel(number)

    def _received(self, number: int, kind: int, value: Any) -> None:
        if kind == _CALL:
            self._running[number] = asyncio.create_task(self._answer(number, *value))
            self._running[number].add_done_callback(lambda _: self._running.pop(number))
        else:
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        task = self._running.get(number)
        if task and not task.cancelling():  # a second time would break into its clean-up
            task.cancel()

    async def _answer(self, number: int, method: str, args: tuple[object, ...]) -> None:
        try:
            work = self._methods[method](*args)
            if isinstance(work, Awaitable):
                self._send(number, _RESULT, await work)
                return
            async with aclosing(work):
                async for value in work:
                    self._send(number, _VALUE, value)
            self._send(number, _RESULT, None)
        except Exception as error:
            self._send(number, _ERROR, _portable(error))


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a type that the caller can unpickle without importing an engine."""
    trace = "".join(format_exception(error))
    if type(error).__module__.partition(".")[0] not in ("builtins", "tokenway"):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the other process: {trace}")
    return error


def _gone() -> ConnectionError:
    return ConnectionResetError("the other process has gone")
