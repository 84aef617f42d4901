"""Checks a request against its model and turns it into tokens, before any engine is asked."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from tokenway.backends import Constraint, Sampling
from tokenway.gateway.core.model import Model
from tokenway.gateway.core.sampling import settle
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_PROMPTS
from tokenway.gateway.schema import Chat, Prompt, Request, Toolset
from tokenway.gateway.text.constraints.checks import prepare_constraint
from tokenway.gateway.text.formats import reasoning
from tokenway.gateway.text.formats.tool_prompts import forced_call_schema


class Plan(Struct, kw_only=True):
    prompts: Sequence[Prompt]
    sampling: Sampling
    stop_ids: frozenset[int]
    stop_strings: Sequence[str]
    constraint: Constraint | None = None
    toolset: Toolset | None = None  # when the answer may hold calls
    strict_calls: Constraint | None = None  # what a call that was not forced must fit, if its tool is strict
    may_think: bool = False  # a leading <think> block is reasoning
    thinking: bool = False  # the template has opened that block
    reasoning_budget: int | None = None
    affinity: int | None = None  # how many prompt tokens identify the conversation

    @property
    def may_interrupt(self) -> bool:
        """The gateway may stop the engine for what it reads, so it has to see each token at once."""
        return bool(self.stop_strings or self.toolset or self.constraint) or self.reasoning_budget is not None


def compiles_grammar(request: Request) -> bool:
    """Planning such a request can be slow however short it is."""
    toolset = request.input.toolset if isinstance(request.input, Chat) else None
    checks_calls = toolset is not None and (toolset.mode == "required" or any(tool.strict for tool in toolset.tools))
    return request.constraint is not None or checks_calls


def make_plan(request: Request, model: Model) -> Plan:
    """Synchronous, and fit for a worker thread."""
    model.check_ids(request.stop_token_ids, "stop_token_ids")
    chat = request.input if isinstance(request.input, Chat) else None
    end_ids = model.chat.end_ids if chat else model.tokenizer.end_ids
    plan = Plan(
        prompts=(),
        sampling=settle(request, model),
        stop_ids=frozenset(request.stop_token_ids).union(() if request.ignore_eos else end_ids),
        stop_strings=[stop for stop in request.stop if stop],
        toolset=_usable_tools(chat.toolset) if chat else None,
        reasoning_budget=request.reasoning_budget,
    )
    plan.constraint = _constraint(request, plan)
    if plan.toolset and plan.toolset.mode == "auto" and (strict := [t for t in plan.toolset.tools if t.strict]):
        plan.strict_calls = prepare_constraint(_call_form(Toolset(strict, parallel=False)), "tools")
    if isinstance(request.input, Chat):
        _add_chat(plan, request.input, model, echo=request.echo)
    else:
        if (choices := len(request.input) * request.n) > MAX_PROMPTS:
            raise bad_field("n", f"{choices} choices over all the prompts, and the most is {MAX_PROMPTS}")
        plan.prompts = [
            model.prompt(given, "prompt", add_special_tokens=request.add_special_tokens, echo=request.echo)
            for given in request.input
        ]
    longest = max(len(prompt.ids) for prompt in plan.prompts)
    if request.max_tokens is None or request.clips_max_tokens:
        model.check_room(longest, 1, "messages")
    else:
        model.check_room(longest, request.max_tokens, "max_tokens")
    return plan


def _add_chat(plan: Plan, chat: Chat, model: Model, *, echo: bool) -> None:
    rendered = model.chat.render(chat)
    plan.prompts = [model.prompt(rendered.text, "messages", echo=echo)]
    if model.pool.routes_by_prefix:
        plan.affinity = len(model.tokenizer.encode(rendered.opening))
    if model.splits_reasoning:
        plan.thinking = reasoning.opens_reasoning(rendered.text)
        # Waiting for a block before a constraint costs a round trip, so only a model that may open one gets it.
        expected = model.chat.knows_reasoning and not rendered.text.rstrip().endswith(reasoning.CLOSE)
        plan.may_think = plan.thinking or expected or plan.constraint is None


def _usable_tools(toolset: Toolset | None) -> Toolset | None:
    if toolset is None:
        return None
    names = {tool.name for tool in toolset.tools}
    if len(names) < len(toolset.tools):
        raise bad_field("tools", "two tools have the same name")
    if toolset.only is not None and toolset.only not in names:
        raise bad_field("tool_choice", f"there is no function named {toolset.only!r:.100} in `tools`")
    if toolset.mode == "required" and not names:
        raise bad_field("tool_choice", "a call is required, and there are no `tools`")
    return toolset if names and toolset.mode != "none" else None


def _call_form(toolset: Toolset) -> Constraint:
    return Constraint("json_schema", msgspec.json.encode(forced_call_schema(toolset)).decode())


def _constraint(request: Request, plan: Plan) -> Constraint | None:
    constraint, param = request.constraint, "response_format"
    if plan.toolset and plan.toolset.mode == "required":
        constraint, param = _call_form(plan.toolset), "tools"
    if constraint is None:
        return None
    cutting = {"stop": plan.stop_strings, "stop_token_ids": request.stop_token_ids, "ignore_eos": request.ignore_eos}
    for field, value in cutting.items():
        if value:
            raise bad_field(field, "cannot be combined with a constraint or a forced call, which decides the end")
    return prepare_constraint(constraint, param)
