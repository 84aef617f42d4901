"""What the scheduler asks of loaded weights: run some tokens, return some logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Ids = NDArray[np.int64]


class Limits(Struct, frozen=True, kw_only=True):
    context_length: int
    max_concurrency: int
    cache_tokens: int  # cells in the KV cache, for all sequences together; at least `context_length`
    batch_tokens: int  # prompt tokens in one step
    reuses_prefixes: bool = True  # false where a sequence's state cannot be cut short or shared

    @property
    def slots(self) -> int:
        """Sequences in the cache: the running ones, and as many finished ones whose prefix may come again."""
        return 2 * self.max_concurrency


class Span(Struct, frozen=True):
    """The next tokens of one sequence."""

    slot: int
    start: int  # the position of ids[0]
    ids: Sequence[int]
    outputs: int  # logits are wanted for this many of the last positions
    cells: Ids  # where each position up to the span's end has its keys and values

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Model(ABC):
    """Used from one thread. A model finds a sequence's state by `Span.cells`, or by slot through the hooks below."""

    limits: Limits
    vocabulary_size: int

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> Logits:
        """One row for each wanted output, in order. The rows are valid until the next call."""

    def holds(self, slot: int, length: int) -> bool:
        """Whether the slot could go on from `length`. A sliding window may have let those positions go."""
        return True

    def truncate(self, slot: int, length: int) -> None:  # noqa: B027
        """Forget the slot's positions from `length` on."""

    def share(self, source: int, target: int, length: int) -> None:  # noqa: B027
        """Give the empty slot `target` the first `length` positions of `source`."""

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector would not."""
