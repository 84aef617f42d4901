"""Calls from one of the gateway's processes to another, over a socket that no stranger can reach.

A message is a pickle. Calls may overlap, and each has a number that its replies repeat.
"""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing, suppress
from enum import IntEnum, auto
from itertools import count
from traceback import format_exception
from typing import Any

Method = Callable[..., Awaitable[object] | AsyncGenerator[Any, None]]
_LENGTH_BYTES = 8


class _Kind(IntEnum):
    """What a message is. The caller sends the first two, and gets the others."""

    CALL = auto()
    CANCEL = auto()
    VALUE = auto()  # one that a generator has yielded
    RESULT = auto()  # the method has returned
    ERROR = auto()  # it has raised


class Channel:
    """The calling end. Once the other end has gone, every call raises ConnectionError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._outbox = _Outbox(writer)
        self._numbers = count()
        self._replies: dict[int, asyncio.Queue[tuple[_Kind, Any]]] = {}  # by the number of their call
        self._reading = asyncio.create_task(self._read(reader))
        self._reading.add_done_callback(self._fail_calls)

    @property
    def is_open(self) -> bool:
        return not self._reading.done()

    async def call(self, method: str, *args: object, cancellable: bool = True) -> Any:
        """Gives what a coroutine returns. Unless it is `cancellable`, it runs to its end even if the caller leaves."""
        number = self._begin(method, args)
        try:
            _, result = await self._next_reply(number)
            return result
        finally:
            self._end(number, cancel=cancellable)

    async def stream(self, method: str, *args: object) -> AsyncGenerator[Any, None]:
        """Yields what a generator yields. That stays open for no longer than this does."""
        number = self._begin(method, args)
        try:
            while True:
                kind, value = await self._next_reply(number)
                if kind is _Kind.RESULT:
                    return
                yield value
        finally:
            self._end(number, cancel=True)

    def close(self) -> None:
        self._reading.cancel()
        self._outbox.close()

    def _begin(self, method: str, args: tuple[object, ...]) -> int:
        if not self.is_open:
            raise _gone()
        number = next(self._numbers)
        self._outbox.send(number, _Kind.CALL, (method, args))
        self._replies[number] = asyncio.Queue()
        return number

    async def _next_reply(self, number: int) -> tuple[_Kind, Any]:
        kind, value = await self._replies[number].get()
        if kind is not _Kind.VALUE:
            del self._replies[number]
        if kind is _Kind.ERROR:
            raise value
        return kind, value

    def _end(self, number: int, *, cancel: bool) -> None:
        is_unfinished = self._replies.pop(number, None) is not None
        if is_unfinished and cancel:
            self._outbox.send(number, _Kind.CANCEL, None)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, kind, value = await _receive(reader)
                if number in self._replies:
                    self._replies[number].put_nowait((kind, value))

    def _fail_calls(self, _: object) -> None:
        self._outbox.close()
        for replies in self._replies.values():
            replies.put_nowait((_Kind.ERROR, _gone()))


async def answer_calls(
    methods: Mapping[str, Method], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Runs the calls of one `Channel` until that has gone, and then cancels those that are left."""
    running: dict[int, asyncio.Task[None]] = {}

    def start(number: int, name: str, args: tuple[object, ...]) -> None:
        running[number] = asyncio.create_task(_answer(number, methods[name], args, outbox))
        running[number].add_done_callback(lambda _: running.pop(number))

    with closing(_Outbox(writer)) as outbox, suppress(asyncio.IncompleteReadError, ConnectionError):
        try:
            while True:
                number, kind, call = await _receive(reader)
                if kind is _Kind.CALL:
                    start(number, *call)
                elif number in running:
                    running[number].cancel()
        finally:
            await asyncio.sleep(0)  # a call that came just before the end still counts
            for task in running.values():
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)


async def _answer(number: int, method: Method, args: tuple[object, ...], outbox: "_Outbox") -> None:
    try:
        work = method(*args)
        if isinstance(work, Awaitable):
            outbox.send(number, _Kind.RESULT, await work)
            return
        async with aclosing(work):
            async for value in work:
                outbox.send(number, _Kind.VALUE, value)
        outbox.send(number, _Kind.RESULT, None)
    except Exception as error:
        outbox.send(number, _Kind.ERROR, _portable(error))


class _Outbox:
    """Sends messages. Those of one turn of the event loop leave in one write, and so wake the other end once."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._unsent: list[bytes] = []

    def send(self, number: int, kind: _Kind, value: object) -> None:
        data = pickle.dumps((number, kind, value), pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += (len(data).to_bytes(_LENGTH_BYTES), data)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._unsent and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()


async def _receive(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a type that the caller can unpickle without importing an engine."""
    trace = "".join(format_exception(error))
    if type(error).__module__.partition(".")[0] not in ("builtins", "tokenway"):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the other process: {trace}")
    return error


def _gone() -> ConnectionError:
    return ConnectionResetError("the other process has gone")
