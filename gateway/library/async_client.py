"""The client for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import suppress
from typing import Any, Literal, Self, overload

from tokenway.gateway import operations
from tokenway.gateway.adjustments import Adjustment
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.dialects.chat import ChatBody, ChatChunk, ChatReply
from tokenway.gateway.dialects.completions import CompletionBody, CompletionReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody, LikelihoodsReply
from tokenway.gateway.dialects.rerank import RerankBody, RerankReply
from tokenway.gateway.library.client import Documents, Messages, Prompts
from tokenway.gateway.library.runtime import Runtime
from tokenway.gateway.library.warning import warn_of
from tokenway.gateway.operations import Operation, Stream


class AsyncClient:
    """`Client`'s twin. It is ready once it has been awaited or entered, and any event loop may use it."""

    def __init__(self, models: Sequence[ModelSettings]) -> None:
        self._runtime = Runtime(models)
        weakref.finalize(self, self._runtime.stop).atexit = False

    @overload
    async def chat(self, messages: Messages, *, stream: Literal[False] = False, **fields: Any) -> ChatReply: ...
    @overload
    async def chat(
        self, messages: Messages, *, stream: Literal[True], **fields: Any
    ) -> AsyncGenerator[ChatChunk, None]: ...
    async def chat(self, messages: Messages, *, stream: bool = False, **fields: Any) -> Any:
        return await self._call(operations.generate, ChatBody, messages=messages, stream=stream, **fields)

    @overload
    async def complete(self, prompt: Prompts, *, stream: Literal[False] = False, **fields: Any) -> CompletionReply: ...
    @overload
    async def complete(
        self, prompt: Prompts, *, stream: Literal[True], **fields: Any
    ) -> AsyncGenerator[CompletionReply, None]: ...
    async def complete(self, prompt: Prompts, *, stream: bool = False, **fields: Any) -> Any:
        return await self._call(operations.generate, CompletionBody, prompt=prompt, stream=stream, **fields)

    async def likelihoods(self, *, candidates: Sequence[str], **fields: Any) -> LikelihoodsReply:
        fields["candidates"] = candidates
        reply: LikelihoodsReply = await self._call(operations.likelihoods, LikelihoodsBody, **fields)
        return reply

    async def embed(self, input: Prompts, **fields: Any) -> EmbeddingsReply:
        reply: EmbeddingsReply = await self._call(operations.embeddings, EmbeddingsBody, input=input, **fields)
        return reply

    async def rerank(self, query: str, documents: Documents, **fields: Any) -> RerankReply:
        reply: RerankReply = await self._call(operations.rerank, RerankBody, query=query, documents=documents, **fields)
        return reply

    async def close(self) -> None:
        """End the calls that are running, and free the models."""
        self._runtime.stop()
        await asyncio.wrap_future(self._runtime.closed)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._runtime.opened)
        except BaseException:
            self._runtime.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, operation: Operation, body_type: type[Any], /, **fields: Any) -> Any:
        if not self._runtime.opened.done():
            await self
        reply, adjustments = await asyncio.wrap_future(self._runtime.call(operation, body_type, fields))
        warn_of(adjustments, stacklevel=3)
        return self._chunks(reply) if isinstance(reply, Stream) else reply

    async def _chunks(self, stream: Stream) -> AsyncGenerator[Any, None]:
        loop, chunks = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def deliver(chunk: object) -> None:
            with suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        relaying = self._runtime.relay(stream, deliver)
        try:
            while (chunk := await chunks.get()) is not None:
                if isinstance(chunk, Adjustment):
                    warn_of([chunk], stacklevel=2)
                else:
                    yield chunk
            relaying.result()
        finally:
            relaying.cancel()
