"""What the scheduler asks of loaded weights: run some tokens, and pick the next ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from msgspec import Struct

from tokenway.backends.interface import SetupError
from tokenway.backends.local.arrays import Ids, Logits
from tokenway.backends.local.drafts import StepCosts
from tokenway.backends.local.options import MAX_DRAFT_TOKENS, Options
from tokenway.backends.local.picks import Pick, Picked, pick_from
from tokenway.backends.local.vision import ImageBlock, Vision

DRAFT_TOKENS = 7  # with the token that is certain they make 8 rows, which CPU kernels take in whole tiles


class Limits(Struct, frozen=True, kw_only=True):
    context_length: int
    max_concurrency: int
    cache_tokens: int  # cells in the KV cache, for all sequences together; at least `context_length`
    batch_tokens: int  # prompt tokens in one step
    reuses_prefixes: bool = True  # false where a sequence's state cannot be cut short or shared
    draft_tokens: int = 0  # for one sequence in one step

    @property
    def slots(self) -> int:
        """Sequences in the cache: the running ones, and as many finished ones whose prefix may come again."""
        return 2 * self.max_concurrency


def fit_limits(
    options: Options, model_context: int, affordable_tokens: int, concurrency: int, *, gpu: bool, reuses_prefixes: bool
) -> Limits:
    """The operator's options, completed from what the model allows and from the adapter's defaults."""
    if options.context_length and options.context_length > model_context:
        raise SetupError(f"context_length is {options.context_length}, but this model allows {model_context} at most")
    if options.context_length and options.cache_tokens and options.context_length > options.cache_tokens:
        raise SetupError(f"cache_tokens must be at least context_length, which is {options.context_length}")
    concurrency = options.max_concurrency or concurrency
    context = options.context_length or min(model_context, options.cache_tokens or affordable_tokens)
    draft_tokens = DRAFT_TOKENS if options.draft_tokens is None else options.draft_tokens
    return Limits(
        context_length=context,
        max_concurrency=concurrency,
        cache_tokens=options.cache_tokens or max(context, min(affordable_tokens, context * concurrency)),
        batch_tokens=options.batch_tokens or (2048 if gpu else 256),
        reuses_prefixes=reuses_prefixes,
        draft_tokens=draft_tokens if reuses_prefixes else 0,  # a wrong draft must be taken back
    )


class Span(Struct, frozen=True):
    """The next tokens of one sequence: either text, or one whole block of an image."""

    slot: int
    start: int  # the index of ids[0] in its sequence
    ids: Sequence[int]
    outputs: int  # logits are wanted for this many of the last positions
    cells: Ids  # where each position up to the span's end has its keys and values
    image: ImageBlock | None = None  # `ids` then only name it
    lag: int = 0  # how many more tokens than positions the images before `start` have taken

    @property
    def position(self) -> int:
        return self.start - self.lag

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def is_short(self) -> bool:
        """Whether it is text of no more than a token and a draft."""
        return len(self.ids) <= MAX_DRAFT_TOKENS + 1 and self.image is None


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    """Which of the spans' tokens, laid end to end, have their logits wanted."""
    ends = accumulate(len(span.ids) for span in spans)
    return [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]


class Weights:
    """A loaded model of any kind. Used from one thread."""

    limits: Limits
    vocabulary_size: int

    def close(self) -> None:
        """Free what the garbage collector would not."""


class Model(Weights, ABC):
    """Generates. It finds a sequence's state by `Span.cells`, or by slot through the hooks below."""

    vision: Vision | None = None
    step_costs = StepCosts()
    is_untimed = False  # a request was waiting for it to load, so its `step_costs` are measured later

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> Logits:
        """One row for each wanted output, in order. The rows are valid until the next call."""

    def pick(self, spans: Sequence[Span], picks: Sequence[Pick]) -> Sequence[Picked]:
        """Run a step, with one pick for each wanted output. The results are valid until the next call."""
        return [partial(pick_from, *pair) for pair in zip(self.forward(spans), picks, strict=True)]

    def holds(self, slot: int, length: int) -> bool:
        """Whether the slot could go on from `length`. A sliding window may have let those positions go."""
        return True

    def truncate(self, slot: int, length: int) -> None:
        """Forget the slot's positions from `length` on."""

    def set_aside(self, slot: int, start: int) -> None:
        """The slot is idle, and no other holds its positions from `start` on."""

    def share(self, source: int, target: int, length: int) -> None:
        """Give the empty slot `target` the first `length` positions of `source`."""

    def close(self) -> None:
        if self.vision:
            self.vision.close()
