"""Models on a thread and an event loop of their own, so that any thread and any loop can call them."""

import asyncio
import json
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from threading import Thread
from typing import Any, TypeVar

import msgspec

from tokenway.backends import EngineError
from tokenway.gateway.adjustments import Adjustment, recording, summarize
from tokenway.gateway.core import Caller, Catalog, ModelSettings
from tokenway.gateway.dialects.shared.decoding import decode
from tokenway.gateway.dialects.shared.writer import ChunkWriter, encode
from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.fleet import Observer
from tokenway.gateway.operations import Operation, Stream

T = TypeVar("T")
_IDLE_FIELDS = frozenset({"user", "metadata", "store"})  # OpenAI's, which change no answer
Result = tuple[Any, list[Adjustment]]  # the reply or, for a stream, what `relay` takes


class Runtime:
    def __init__(self, models: Sequence[ModelSettings]) -> None:
        self._catalog = Catalog(Observer())
        # Never uvloop, whatever the host has chosen: it takes over SIGCHLD once an engine is started.
        self._runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._loop = self._runner.get_loop()
        self._stopping, self._stopped = False, asyncio.Event()
        self._calls: set[asyncio.Task[Any]] = set()
        self.closed: Future[None] = Future()
        self.closed.set_running_or_notify_cancel()  # a waiter that is cancelled must not cancel it for the others
        Thread(target=self._run, name="tokenway", daemon=True).start()
        self.opened = self._submit(self._open(models))

    def call(self, operation: Operation, body_type: type[Any], fields: Mapping[str, Any]) -> Future[Result]:
        """The fields go by way of JSON, as over HTTP."""
        if unknown := fields.keys() - body_type.__struct_fields__ - _IDLE_FIELDS:
            warnings.warn(f"tokenway ignores the unknown field {min(unknown)!r}", stacklevel=4)
        return self._submit(self._call(operation, body_type, fields))

    def relay(self, stream: Stream, deliver: Callable[[Any], object]) -> Future[None]:
        """`deliver` gets each chunk and each adjustment, and then None however the stream ends.

        Cancel the result to stop the engine.
        """
        relaying = self._submit(_relay(stream, deliver))
        relaying.add_done_callback(lambda _: deliver(None))
        return relaying

    def stop(self) -> None:
        """Returns at once. `closed` tells when the models have been freed."""
        self._stopping = True
        with suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self._stopped.set)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._stopping:
            work.close()
            raise _closed()
        return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            return await work
        except asyncio.CancelledError:
            if self._stopping:
                raise _closed() from None
            raise
        finally:
            self._calls.discard(task)

    async def _open(self, models: Sequence[ModelSettings]) -> None:
        await self._catalog.open(models)
        if not self._catalog.ready:  # a server would wait for its engines; a script wants to know
            try:
                await self._catalog.find(models[0].name).fleet.reached()
            except EngineError as error:
                raise UnavailableError(f"{models[0].name}: {error}", code="no_healthy_replica") from None

    async def _call(self, operation: Operation, body_type: type[Any], fields: Mapping[str, Any]) -> Result:
        model = self._catalog.find(fields.get("model"))
        raw = _as_json({**fields, "model": model.name})
        with recording(strict=False) as adjustments:
            prepared = await operation(decode(raw, body_type), model, Caller(request_bytes=len(raw)))
            reply = prepared.stream or await prepared.reply()
        return reply, summarize(adjustments, prepared.field_names)

    def _run(self) -> None:
        try:
            with self._runner:
                self._runner.run(self._serve_until_stopped())
        finally:
            self.closed.set_result(None)

    async def _serve_until_stopped(self) -> None:
        await self._stopped.wait()
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._catalog.close()
        self._catalog = Catalog(Observer())  # the caller may keep this object, and need not keep the tokenizers


async def _relay(stream: Stream, deliver: Callable[[Any], object]) -> None:
    generation, writer = stream.generation, stream.writer
    assert isinstance(writer, ChunkWriter)
    with recording(strict=False) as adjustments:
        async with aclosing(generation.events()) as events:
            async for event in events:
                if adjustments:
                    for adjustment in summarize(adjustments, generation.request.field_names):
                        deliver(adjustment)
                    adjustments.clear()
                for chunk in writer.chunks(event):
                    deliver(chunk)
    for chunk in writer.closing_chunks(generation.usage):
        deliver(chunk)


def _as_json(fields: Mapping[str, Any]) -> bytes:
    try:
        return encode(fields)
    except UnicodeEncodeError:  # half of a surrogate pair, which only the standard library can write
        return json.dumps(fields, default=msgspec.to_builtins).encode()


def _closed() -> UnavailableError:
    return UnavailableError("the model has been closed", code="shutting_down")
