"""What a door gives every operation, and what it gets back: a checked request that is ready to run."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct

from tokenway.backends import Task
from tokenway.gateway.access import Caller
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.core import Context, Generation, ServedModel, Work
from tokenway.gateway.dialects.shared.writer import Writer
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Usage

OnFinish = Callable[[Usage], Awaitable[None]]  # runs once the writer has had every event


class Stream(Struct, frozen=True):
    """A reply to be sent in pieces: what `writer` makes of each of the generation's events, and then `closing`."""

    generation: Generation
    writer: Writer
    on_finish: OnFinish | None = None

    async def closing(self) -> bytes:
        if self.on_finish:
            await self.on_finish(self.generation.usage)
        return self.writer.closing(self.generation.usage)


class Prepared(Struct, frozen=True):
    """A request that has passed its checks. No engine has been asked, so a door may still turn it away."""

    reply: Callable[[], Awaitable[object]]
    work: Work | None = None  # None if it needs no engine
    stream: Stream | None = None  # to be read in place of `reply`
    field_names: Mapping[str, str] = {}  # what the client calls the fields that adjustments name
    reply_id: str | None = None  # the `id` that its reply will have


Operation = Callable[[Any, Context], Awaitable[Prepared]]


def context_for(
    body: object,
    model: ServedModel,
    caller: Caller,
    adjustments: Adjustments,
    *,
    engine_headers: Mapping[str, str] = {},
    replies_in_json: bool = False,
) -> Context:
    """Makes the context in which an operation runs a body. Here alone are its cache salt and priority settled."""
    salt = caller.cache_salt(is_shared=model.settings.shared_cache, given=getattr(body, "cache_salt", None))
    priority = "low" if getattr(body, "service_tier", None) == "flex" else caller.priority
    return Context(model, caller, adjustments, salt, engine_headers, replies_in_json, priority)


_ONLY_USE = {"embed": "only makes embeddings: use /v1/embeddings", "rerank": "only reranks: use /v1/rerank"}
_UNFIT_FOR = {"embed": "is not an embedding model", "rerank": "is not a cross-encoder"}


def check_task(model: ServedModel, task: Task) -> None:
    """Raises unless that is what the model is for."""
    if model.task != task:
        cause = _ONLY_USE.get(model.task) or _UNFIT_FOR[task]
        raise bad_field("model", f"{model.name} {cause}")
