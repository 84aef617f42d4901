"""What every operation gives its door: a checked request that is ready to run."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct

from tokenway.gateway.core import Caller, Generation, ServedModel, Work
from tokenway.gateway.dialects.shared.writer import Writer
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Usage

OnFinish = Callable[[Usage], Awaitable[None]]  # runs once the writer has had every event


class Stream(Struct, frozen=True):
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
    work: Work | None = None
    stream: Stream | None = None  # to be read in place of `reply`
    field_names: Mapping[str, str] = {}  # what the client calls the fields that adjustments name


Operation = Callable[[Any, ServedModel, Caller], Awaitable[Prepared]]


_ONLY = {"embed": "only makes embeddings: use /v1/embeddings", "rerank": "only reranks: use /v1/rerank"}


def check_kind(model: ServedModel, *, embeddings: bool = False, rerank: bool = False) -> None:
    """With neither, the model must generate."""
    task = model.purpose.task
    if task != ("embed" if embeddings else "rerank" if rerank else "generate"):
        cause = _ONLY.get(task) or ("is not an embedding model" if embeddings else "is not a cross-encoder")
        raise bad_field("model", f"{model.name} {cause}")
