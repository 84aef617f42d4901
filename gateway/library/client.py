"""The blocking client."""

import weakref
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Literal, Self, TypeVar, overload

from tokenway.gateway import operations
from tokenway.gateway.adjustments import Adjustment
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.dialects.chat import ChatBody, ChatChunk, ChatReply
from tokenway.gateway.dialects.completions import CompletionBody, CompletionReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody, LikelihoodsReply
from tokenway.gateway.dialects.rerank import RerankBody, RerankReply
from tokenway.gateway.library.runtime import Runtime
from tokenway.gateway.library.warning import warn_of
from tokenway.gateway.operations import Operation, Stream

T = TypeVar("T")
Messages = Sequence[Any]  # dicts, or messages from earlier replies
Documents = Sequence[str | Mapping[str, Any]]  # a mapping has a `text`
Prompts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]


class Client:
    """Each method takes the fields of its route in the HTTP API. Calls from several threads run as one batch."""

    def __init__(self, models: Sequence[ModelSettings]) -> None:
        self._runtime = Runtime(models)
        weakref.finalize(self, self._runtime.stop).atexit = False
        try:
            _result(self._runtime.opened)
        except BaseException:
            self._runtime.stop()
            raise

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **fields: Any) -> ChatReply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Generator[ChatChunk, None, None]: ...
    def chat(self, messages: Messages, *, stream: bool = False, **fields: Any) -> Any:
        return self._call(operations.generate, ChatBody, messages=messages, stream=stream, **fields)

    @overload
    def complete(self, prompt: Prompts, *, stream: Literal[False] = False, **fields: Any) -> CompletionReply: ...
    @overload
    def complete(
        self, prompt: Prompts, *, stream: Literal[True], **fields: Any
    ) -> Generator[CompletionReply, None, None]: ...
    def complete(self, prompt: Prompts, *, stream: bool = False, **fields: Any) -> Any:
        return self._call(operations.generate, CompletionBody, prompt=prompt, stream=stream, **fields)

    def likelihoods(self, *, candidates: Sequence[str], **fields: Any) -> LikelihoodsReply:
        reply: LikelihoodsReply = self._call(operations.likelihoods, LikelihoodsBody, candidates=candidates, **fields)
        return reply

    def embed(self, input: Prompts, **fields: Any) -> EmbeddingsReply:
        reply: EmbeddingsReply = self._call(operations.embeddings, EmbeddingsBody, input=input, **fields)
        return reply

    def rerank(self, query: str, documents: Documents, **fields: Any) -> RerankReply:
        reply: RerankReply = self._call(operations.rerank, RerankBody, query=query, documents=documents, **fields)
        return reply

    def close(self) -> None:
        """End the calls that are running, and free the models."""
        self._runtime.stop()
        self._runtime.closed.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, operation: Operation, body_type: type[Any], /, **fields: Any) -> Any:
        reply, adjustments = _result(self._runtime.call(operation, body_type, fields))
        warn_of(adjustments, stacklevel=3)
        return self._chunks(reply) if isinstance(reply, Stream) else reply

    def _chunks(self, stream: Stream) -> Generator[Any, None, None]:
        chunks: SimpleQueue[Any] = SimpleQueue()
        relaying = self._runtime.relay(stream, chunks.put)
        try:
            while (chunk := chunks.get()) is not None:
                if isinstance(chunk, Adjustment):
                    warn_of([chunk], stacklevel=2)
                else:
                    yield chunk
            relaying.result()
        finally:
            relaying.cancel()


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the engine stops too
