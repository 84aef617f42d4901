"""One request inside the engine: it is given logits, and turns them into steps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from tokenway.backends.interface import Score, Step, TokenRequest
from tokenway.backends.local.logprobs import score
from tokenway.backends.local.model import Logits
from tokenway.backends.local.sampler import Sampler
from tokenway.backends.local.vision import ImageBlock

if TYPE_CHECKING:
    from tokenway.backends.local.grammar import Grammar


class Job:
    def __init__(
        self,
        request: TokenRequest,
        vocabulary_size: int,
        grammar: "Grammar | None" = None,
        images: Mapping[int, ImageBlock] | None = None,
    ) -> None:
        self.images = images or {}  # by where they start in the prompt, which has been expanded
        self.tokens = [*request.prompt, *request.generated]
        self.cancelled = False  # the one field that another thread writes
        self.alone_until = 0  # after a failed step, the job has steps to itself up to this position
        self._request = request
        self._vocabulary_size = vocabulary_size
        self._grammar = grammar
        self._sampler = Sampler(request.sampling, self._prompt_ids(), request.generated)
        self._remaining = 0 if grammar and grammar.finished else request.max_tokens
        self._next_scored = request.score_prompt_from or len(request.prompt)
        self._prompt_scores: list[Score] | None = None if request.score_prompt_from is None else []
        self._cached_tokens: int | None = None
        self._prompt_tokens = len(request.prompt) if images else None

    @property
    def length(self) -> int:
        """How many of `tokens` the model must see. Scoring a prompt does not need its last one."""
        return len(self.tokens) if self._remaining else len(self._request.prompt) - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. Only what lies before it can come from the cache."""
        return (self._next_scored if self._scoring else len(self.tokens)) - 1

    @property
    def done(self) -> bool:
        return not self._remaining and not self._scoring

    @property
    def _scoring(self) -> bool:
        return self._next_scored < len(self._request.prompt)

    def text_end(self, start: int) -> int:
        """Where the text that goes on from `start` ends."""
        return min((at for at in self.images if at >= start), default=self.length)

    def lag(self, start: int) -> int:
        return sum(image.length - image.positions for at, image in self.images.items() if at < start)

    def admit(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self._cached_tokens = min(cached_tokens, len(self._request.prompt))

    def advance(self, rows: Logits, end: int) -> Step | None:
        """Take the logits of the positions just before `end`. None while the prompt is still being read."""
        if self._prompt_scores is not None:
            for logits in rows[: len(self._request.prompt) - self._next_scored]:
                self._prompt_scores.append(self._score(logits, self.tokens[self._next_scored]))
                self._next_scored += 1
        if end < self.length:
            return None
        if not self._remaining:
            return self.step()
        logits = rows[-1]
        token = self._sampler.sample(logits[: self._vocabulary_size], self._grammar.allowed if self._grammar else None)
        self.tokens.append(token)
        self._remaining -= 1
        stopped = token in self._request.stop_ids
        if self._grammar and not stopped:
            self._grammar.consume([token])
        step = self.step(stopped=stopped)
        step.ids = [token]
        if self._request.top_logprobs is not None:
            step.scores = [self._score(logits, token)]
        return step

    def step(self, *, stopped: bool = False) -> Step:
        """A step with no tokens: the finish if it has come, and what is reported once about the prompt."""
        finish: Literal["stop", "length"] | None = None if self._remaining else "length"
        if stopped or (self._grammar and self._grammar.finished):
            finish = "stop"
        step = Step(finish=finish, prompt_scores=self._prompt_scores, cached_tokens=self._cached_tokens or 0)
        step.prompt_tokens = self._prompt_tokens
        self._prompt_scores, self._cached_tokens, self._prompt_tokens = None, 0, None
        return step

    def _prompt_ids(self) -> Sequence[int]:
        """In no order, and without the negative numbers that name images."""
        if not self.images:
            return self._request.prompt
        text = [token for token in self._request.prompt if token >= 0]
        return text + [token for image in self.images.values() for token in image.ids if token < self._vocabulary_size]

    def _score(self, logits: Logits, token: int) -> Score:
        return score(logits, token, self._request.top_logprobs or 0, self._vocabulary_size)
