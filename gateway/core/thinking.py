"""Lets a model think freely, within a budget, and holds only its answer to a constraint."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.text.formats.reasoning import CLOSE, ReasoningSplitter
from tokenway.gateway.text.tokens.detokenizer import Detokenizer
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

Generate = Callable[[TokenRequest], AsyncGenerator[Step, None]]


async def think_then_answer(
    generate: Generate, request: TokenRequest, tokenizer: Tokenizer, *, opened: bool, budget: int | None = None
) -> AsyncGenerator[Step, None]:
    """Run to the end of the block, then continue under the constraint. An answer with no block starts over."""
    thought = _Thought(tokenizer, opened, budget, constrained=request.constraint is not None)
    if thought.ending is None:
        held: list[Step] = []  # until it is known that there is a block
        async with aclosing(generate(_unconstrained(request))) as steps:
            async for step in steps:
                held.append(step := thought.read(step))
                if thought.opened or not request.constraint:
                    for sure in held:
                        yield sure
                    held.clear()
                    if step.finish:
                        return
                if thought.ending is not None:
                    break

    ids = thought.ids if thought.opened else []
    for token_id in (thought.ending or ())[: request.max_tokens - len(ids)]:
        # The engine is made to write it, so that it has its own logprobs like any other token.
        forcing = replace(request.sampling, logit_bias={token_id: 100.0})
        asked = replace(_after(ids, request), max_tokens=1, sampling=forcing, constraint=None)
        async with aclosing(generate(asked)) as steps:
            async for step in steps:
                ids += step.ids
                yield replace(step, finish=None, cached_tokens=0)
    if ids and len(ids) == request.max_tokens:
        yield Step(finish="length")
        return
    async with aclosing(generate(_after(ids, request))) as steps:
        async for step in steps:
            step.cached_tokens = 0 if ids else step.cached_tokens
            yield step


class _Thought:
    """Follows the free run, to find the token at which it must be broken off."""

    def __init__(self, tokenizer: Tokenizer, opened: bool, budget: int | None, *, constrained: bool) -> None:
        self.opened = opened
        self.ids: list[int] = []
        self.ending: Sequence[int] | None = None  # once broken off: the tokens that the block still lacks
        self._tokenizer = tokenizer
        self._budget = budget
        self._constrained = constrained
        self._detokenizer = Detokenizer(tokenizer.bytes_of)
        self._splitter = ReasoningSplitter(opened)
        if opened and budget == 0:
            self.ending = self._closing_tag()

    def read(self, step: Step) -> Step:
        """The part of `step` that stands."""
        if self._splitter.closed:
            return step
        for count, token_id in enumerate(step.ids, 1):
            text = self._detokenizer.add(token_id)[0]
            answer = self._splitter.feed(text)[1]
            self.opened = self.opened or self._splitter.thinking
            self.ids.append(token_id)
            if self._splitter.closed and not self._constrained:
                break
            if self._splitter.closed and self.opened and answer:  # a token such as `>{` runs on into the answer
                self.ids.pop()
                return self._break_off(step, count - 1, self._tokenizer.encode_plain(text.removesuffix(answer)))
            if self._splitter.closed:
                return self._break_off(step, count, ())
            is_last = step.finish and count == len(step.ids)
            if self.opened and self._budget is not None and len(self.ids) >= self._budget and not is_last:
                return self._break_off(step, count, self._closing_tag())
        return step

    def _closing_tag(self) -> list[int]:
        return self._tokenizer.encode(f"\n{CLOSE}\n\n")

    def _break_off(self, step: Step, count: int, ending: Sequence[int]) -> Step:
        self.ending = ending
        return replace(step, ids=step.ids[:count], scores=step.scores[:count], finish=None)


def _unconstrained(request: TokenRequest) -> TokenRequest:
    if request.constraint is None:
        return request
    # A turn that ended inside the block would leave no answer to validate.
    bias = {**request.sampling.logit_bias, **dict.fromkeys(request.stop_ids, -100.0)}
    return replace(request, constraint=None, sampling=replace(request.sampling, logit_bias=bias))


def _after(ids: Sequence[int], request: TokenRequest) -> TokenRequest:
    if not ids:
        return request
    return replace(
        request,
        generated=tuple(ids),
        max_tokens=request.max_tokens - len(ids),
        score_prompt_from=None,
        constraint=request.constraint and replace(request.constraint, start=len(ids)),
    )
