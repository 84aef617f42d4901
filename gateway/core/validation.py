"""Checks a request against its model and turns it into tokens, before any engine is asked."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from tokenway.backends import Constraint, Sampling
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import check_ids, check_room, make_prompt
from tokenway.gateway.core.sampling import settle
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_PROMPTS
from tokenway.gateway.schema import Chat, Prompt, Request, Toolset
from tokenway.gateway.text.constraints.checks import prepare_constraint
from tokenway.gateway.text.formats.tool_prompts import forced_call_schema


class ValidRequest(Struct, frozen=True, kw_only=True):
    prompts: Sequence[Prompt]
    sampling: Sampling
    stop_ids: frozenset[int]
    stop_strings: Sequence[str]
    constraint: Constraint | None = None
    toolset: Toolset | None = None  # when the answer may hold calls
    strict_calls: Constraint | None = None  # what a call that was not forced must fit, if its tool is strict
    may_think: bool = False  # a block at the start of the answer is reasoning
    thinking: bool = False  # the template has opened that block
    reasoning_budget: int | None = None
    field_names: Mapping[str, str] = {}

    @property
    def is_steered(self) -> bool:
        return self.constraint is not None or self.reasoning_budget is not None

    @property
    def may_interrupt(self) -> bool:
        """The gateway may stop the engine for what it reads, so it has to see each token at once."""
        return bool(self.stop_strings or self.toolset or self.is_steered)


def compiles_grammar(request: Request) -> bool:
    """Validating such a request can be slow however short it is."""
    toolset = request.input.toolset if isinstance(request.input, Chat) else None
    checks_calls = toolset is not None and (toolset.mode == "required" or any(tool.strict for tool in toolset.tools))
    return request.constraint is not None or checks_calls


def validate(request: Request, model: ServedModel) -> ValidRequest:
    """Synchronous, and fit for a worker thread."""
    check_ids(model, request.stop_token_ids, "stop_token_ids")
    check_ids(model, list(request.logit_bias), "logit_bias")
    chat = request.input if isinstance(request.input, Chat) else None
    toolset = _usable_tools(chat.toolset) if chat else None
    constraint = _constraint(request, toolset)
    strict = [tool for tool in toolset.tools if tool.strict] if toolset and toolset.mode == "auto" else []
    prompts = _prompts(request, model)
    end_ids = model.format.end_ids if chat else model.tokenizer.end_ids
    # Waiting for a block ahead of a constraint costs a round trip, so only a model that is likely to think gets it.
    may_think = bool(chat and model.format.reasoning) and (
        constraint is None or model.format.expects_reasoning(prompts[0].text)
    )
    return ValidRequest(
        prompts=prompts,
        sampling=settle(request, model.settings.defaults),
        stop_ids=frozenset(request.stop_token_ids).union(() if request.ignore_eos else end_ids),
        stop_strings=[stop for stop in request.stop if stop],
        constraint=constraint,
        toolset=toolset,
        strict_calls=_call_constraint(Toolset(strict, parallel=False)) if strict else None,
        may_think=may_think,
        thinking=may_think and model.format.opens_reasoning(prompts[0].text),
        reasoning_budget=request.reasoning_budget,
        field_names=request.field_names,
    )


def _prompts(request: Request, model: ServedModel) -> list[Prompt]:
    inputs = [request.input] if isinstance(request.input, Chat) else request.input
    if (choices := len(inputs) * request.n) > MAX_PROMPTS:
        raise bad_field("n", f"{choices} choices over all the prompts, and the most is {MAX_PROMPTS}")
    prompts = [
        make_prompt(model, it, add_special_tokens=request.add_special_tokens, echo=request.echo) for it in inputs
    ]
    longest = max(len(prompt.ids) for prompt in prompts)
    if request.open_ended:
        check_room(model, longest, 1, "messages")
    else:
        check_room(model, longest, request.max_tokens or 0, "max_tokens")
    return prompts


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


def _call_constraint(toolset: Toolset) -> Constraint:
    schema = msgspec.json.encode(forced_call_schema(toolset)).decode()
    return prepare_constraint(Constraint("json_schema", schema), "tools")


def _constraint(request: Request, toolset: Toolset | None) -> Constraint | None:
    forced = toolset if toolset and toolset.mode == "required" else None
    cutting = {"stop": any(request.stop), "stop_token_ids": request.stop_token_ids, "ignore_eos": request.ignore_eos}
    for field, value in cutting.items() if forced or request.constraint else ():
        if value:
            raise bad_field(field, "cannot be combined with a constraint or a forced call, which decides the end")
    return (
        _call_constraint(forced)
        if forced
        else request.constraint and prepare_constraint(request.constraint, "constraint")
    )
