"""Lets a model think freely, and holds only its answer to a constraint."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.text.detokenizer import Detokenizer
from tokenway.gateway.text.reasoning import ReasoningSplitter

Generate = Callable[[TokenRequest], AsyncGenerator[Step, None]]


async def think_then_answer(
    generate: Generate, request: TokenRequest, bytes_of: Mapping[int, bytes], *, opened: bool
) -> AsyncGenerator[Step, None]:
    """Run to the end of the block, then continue under the constraint. An answer with no block starts over."""
    assert request.constraint is not None
    detokenizer, splitter = Detokenizer(bytes_of), ReasoningSplitter(opened)
    # A turn that ended inside the block would leave no answer to validate.
    bias = {**request.sampling.logit_bias, **dict.fromkeys(request.stop_ids, -100.0)}
    free = replace(request, constraint=None, sampling=replace(request.sampling, logit_bias=bias))
    thought: list[int] = []
    held: list[Step] = []  # until it is known that there is a block
    async with aclosing(generate(free)) as steps:
        async for step in steps:
            for count, token_id in enumerate(step.ids, 1):
                splitter.feed(detokenizer.add(token_id)[0])
                opened = opened or splitter.thinking
                if splitter.closed:
                    step = replace(step, ids=step.ids[:count], scores=step.scores[:count], finish=None)
                    break
            held.append(step)
            if opened:
                for sure in held:
                    thought += sure.ids
                    yield sure
                held.clear()
                if step.finish:
                    return
            if splitter.closed:
                break

    if thought and len(thought) == request.max_tokens:
        yield Step(finish="length")
        return
    if thought:
        request = replace(
            request,
            generated=thought,
            max_tokens=request.max_tokens - len(thought),
            score_prompt_from=None,
            constraint=replace(request.constraint, start=len(thought)),
        )
    async with aclosing(generate(request)) as steps:
        async for step in steps:
            yield step
