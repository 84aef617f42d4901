"""One choice's steps, where they take more than one request to the fleet."""

from collections.abc import AsyncGenerator
from functools import partial

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.core.choosing import CallOrAnswer
from tokenway.gateway.core.model import Model
from tokenway.gateway.core.plan import Plan
from tokenway.gateway.core.thinking import Generate, think_then_answer
from tokenway.gateway.fleet import Ticket
from tokenway.gateway.text.formats.tool_calls import CallParser


def steer(
    request: TokenRequest, plan: Plan, model: Model, ticket: Ticket
) -> tuple[AsyncGenerator[Step, None], CallOrAnswer | None]:
    """The steps, and what knows whether the model chose to call, if it has that choice."""
    generate: Generate = partial(model.pool.generate, ticket=ticket)
    choice = None
    if plan.constraint and plan.toolset and plan.toolset.mode == "auto":
        choice = CallOrAnswer(generate, model.tokenizer.bytes_of, CallParser(model.chat.tool_format, plan.toolset))
        generate = choice.generate
    if not (plan.may_think and (plan.constraint or plan.reasoning_budget is not None)):
        return generate(request), choice
    # A block that fills the context then ends with `length`, and not with a refusal of the answer.
    if (limit := model.pool.context_length) and 0 < (room := limit - len(request.prompt)) < request.max_tokens:
        request = replace(request, max_tokens=room)
    steps = think_then_answer(generate, request, model.tokenizer, opened=plan.thinking, budget=plan.reasoning_budget)
    return steps, choice
