"""The backend interface over any in-process model."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from threading import Lock
from typing import TYPE_CHECKING, get_args

from tokenway.backends.interface import (
    Backend,
    Capabilities,
    Constraint,
    ConstraintKind,
    EngineError,
    RequestError,
    Step,
    TokenRequest,
    Vocabulary,
)
from tokenway.backends.local.job import Job
from tokenway.backends.local.model import Model
from tokenway.backends.local.worker import Worker

if TYPE_CHECKING:
    from tokenway.backends.local.grammar import Grammar, GrammarCompiler

MAX_TOP_LOGPROBS = 100
# Compiling cannot be cancelled, so it has threads of its own, where it holds up no other work of the gateway.
_COMPILERS = ThreadPoolExecutor(max_workers=4, thread_name_prefix="tokenway-grammar")


class LocalBackend(Backend):
    in_process = True

    def __init__(
        self, load: Callable[[], Model], vocabulary: Vocabulary, release: Callable[[], None] = lambda: None
    ) -> None:
        self._load, self._release = load, release  # `release` empties a library's caches after its model has gone
        self._vocabulary = vocabulary
        self._worker: Worker | None = None
        self._context_length = 0
        self._vocabulary_size = 0  # ids that both the tokenizer and the model have
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = Lock()

    async def connect(self) -> Capabilities:
        if self._worker is None or self._worker.failure:
            self._worker = Worker(self._load, self._release)
        limits, model_size = await self._worker.loaded()
        self._context_length = limits.context_length
        self._vocabulary_size = min(model_size, self._vocabulary.size)
        return Capabilities(
            context_length=limits.context_length,
            max_concurrency=limits.max_concurrency,
            max_top_logprobs=min(MAX_TOP_LOGPROBS, self._vocabulary_size),
            prompt_logprobs=True,
            constraints=frozenset(get_args(ConstraintKind)),
            resumes_constraints=True,
            resumes_sampling=True,
        )

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        worker = self._running_worker()
        self._check(request)
        grammar = None
        if constraint := request.constraint:
            grammar = await asyncio.get_running_loop().run_in_executor(_COMPILERS, self._compile, constraint, request)
        job = Job(request, self._vocabulary_size, grammar)
        if job.done:
            yield job.step()
            return
        async with aclosing(worker.stream(job)) as steps:
            async for step in steps:
                yield step

    async def probe(self) -> None:
        self._running_worker()

    async def close(self) -> None:
        worker, self._worker, self._compiler = self._worker, None, None
        if worker:
            await asyncio.to_thread(worker.stop)

    def _running_worker(self) -> Worker:
        if self._worker is None or not self._context_length:
            raise EngineError("the model is not loaded")
        if self._worker.failure:
            raise EngineError(str(self._worker.failure))
        return self._worker

    def _check(self, request: TokenRequest) -> None:
        tokens = [*request.prompt, *request.generated]
        if len(tokens) + request.max_tokens > self._context_length:
            raise RequestError(
                f"this model's maximum context length is {self._context_length} tokens, "
                f"but the request has {len(tokens)} and asks for {request.max_tokens} more",
                code="context_length_exceeded",
            )
        # On a GPU, one id out of range would spoil the device for every later request.
        for param, ids in ("prompt", tokens), ("logit_bias", list(request.sampling.logit_bias)):
            for token in (min(ids, default=0), max(ids, default=0)):
                if not 0 <= token < self._vocabulary_size:
                    raise RequestError(f"{param}: this model has no token with the id {token}", param=param)

    def _compile(self, constraint: Constraint, request: TokenRequest) -> "Grammar":
        from tokenway.backends.local.grammar import GrammarCompiler

        with self._compiler_lock:
            self._compiler = self._compiler or GrammarCompiler(self._vocabulary, self._vocabulary_size)
        return self._compiler.compile(constraint, request.generated, request.stop_ids)
