"""The phases of an answer that takes more than one request to an engine.

Each function here yields, before every token, how that token is to be made: the request that an engine samples it
under, or the very id. It is resumed once the token is in the draft. The last request yielded holds to the end.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from msgspec.structs import replace

from tokenway.backends import TokenRequest
from tokenway.gateway.core.draft import Draft
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.events import Content, text_of

T = TypeVar("T")
Phases = Generator[TokenRequest | int, None, T]

MAX_PREAMBLE = 200  # characters that a model may say ahead of a call, where the other choice is a constrained answer


def steer(draft: Draft, request: ValidRequest, asked: TokenRequest, model: ServedModel) -> Phases[None]:
    constraint, free = asked.constraint, replace(asked, constraint=None)
    if request.may_think:
        yield from _think(draft, request, free, model)
    if draft.reader.finish:
        return
    if constraint is None:
        yield free
    elif request.toolset and request.toolset.mode == "auto" and (yield from _try_calls(draft, free)):
        yield from _until(draft, lambda: False, free)
    else:
        if not (request.toolset and request.toolset.mode == "required"):
            draft.reader.parser = None  # whatever the constraint allows is content
        draft.constrained_from = draft.reader.tokens
        yield replace(asked, constraint=replace(constraint, start=draft.reader.tokens))


def _think(draft: Draft, request: ValidRequest, free: TokenRequest, model: ServedModel) -> Phases[None]:
    """Let the model think, within its budget. Under a constraint, no token of the answer is kept."""
    parser, budget = draft.reader.parser, request.reasoning_budget
    assert parser
    if request.constraint:  # a turn that ended inside the block would leave no answer
        bias = {**free.sampling.logit_bias, **dict.fromkeys(free.stop_ids, -100.0)}
        free, draft.withheld = replace(free, sampling=replace(free.sampling, logit_bias=bias)), True
    yield from _until(draft, lambda: parser.thought or parser.answering, free)
    if request.constraint and not parser.thought:
        draft.rewind(0)
    draft.withheld = False
    if not parser.thought:
        return
    yield from _until(draft, lambda: parser.answering or (budget is not None and draft.reader.tokens >= budget), free)
    if parser.thinking:
        yield from _write(draft, model.format.end_of_reasoning())
    elif request.constraint and (ids := model.format.without_overrun(draft.ids)) is not None:
        draft.rewind(draft.reader.tokens - 1)
        yield from _write(draft, ids)


def _try_calls(draft: Draft, free: TokenRequest) -> Phases[bool]:
    """Let the model start freely, out of the client's sight, and take it all back unless it makes a call.

    One grammar for both calls and the answer would bar the model's own way of opening a call.
    """
    reader, tokens, said, latest = draft.reader, draft.reader.tokens, 0, ""
    draft.withheld = True
    while not (reader.finish or reader.called or said > MAX_PREAMBLE):
        before = len(draft.events)
        yield free
        said += len(latest := text_of(draft.events[before:], Content))
    draft.withheld = False
    if reader.finish == "length" and latest.strip():  # a call cut short must not become an answer made up without it
        return True
    draft.content_is_reasoning = reader.called  # clients would parse content as the answer
    if not reader.called:
        draft.rewind(tokens)
    return reader.called


def _until(draft: Draft, condition: Callable[[], bool], request: TokenRequest) -> Phases[None]:
    while not (draft.reader.finish or condition()):
        yield request


def _write(draft: Draft, ids: Iterable[int]) -> Phases[None]:
    for token in ids:
        if not draft.reader.finish:
            yield token
