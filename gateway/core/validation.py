"""Checks a request against its model and turns it into tokens, before any engine is asked."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec import Struct

from tokenway.backends import Constraint, Sampling
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.core.infilling import infilling_end_ids, with_suffix
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import Input, check_entries, check_ids, check_room, make_batch, make_prompt
from tokenway.gateway.core.rollouts.history import History
from tokenway.gateway.core.sampling import settle
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import bad_field
from tokenway.gateway.limits import MAX_PROMPTS
from tokenway.gateway.schema import Chat, Prompt, Request, Tool, ToolCall, Toolset
from tokenway.gateway.text.constraints.forms import Form, arguments_forms, prepare_form

LEAST_ROOM = 1024  # with less, a client that asks for more had better hear that its conversation is too long


class ValidRequest(Struct, frozen=True, kw_only=True):
    prompts: Sequence[Prompt]
    prompt_entries: int = 0  # tokens and alternatives that the reply repeats or scores
    sampling: Sampling
    stop_ids: frozenset[int]
    stop_strings: Sequence[str]
    open_ended: bool = False  # `max_tokens` is only a ceiling, to be clipped to the room in the context
    min_tokens: int = 0
    is_chat: bool = False
    every_entry: bool = False  # each id has its logprobs, the end of the turn too
    keeps_stop_string: bool = False
    hides_control_tokens: bool = False
    form: Form | None = None  # of the content
    toolset: Toolset | None = None  # when the answer may hold calls
    tool_forms: Mapping[str, Form] = {}  # of the arguments, for the tools that are strict or forced
    earlier_calls: int = 0  # in the conversation
    may_think: bool = False  # a block at the start of the answer is reasoning
    thinking: bool = False  # the template has opened that block
    opens_answer: bool = False  # a constrained answer needs a marker ahead of it, though the model has not thought
    reasoning_budget: int | None = None
    field_names: Mapping[str, str] = {}

    @property
    def forces_calls(self) -> bool:
        return self.toolset is not None and self.toolset.mode == "required"

    @property
    def constraint(self) -> Constraint | None:
        """Of the kind that an engine must be able to hold."""
        return Constraint("json_schema", "{}") if self.forces_calls else self.form.held if self.form else None

    @property
    def is_steered(self) -> bool:
        return bool(self.form or self.tool_forms or self.min_tokens) or self.reasoning_budget is not None

    @property
    def may_interrupt(self) -> bool:
        """The gateway may stop the engine for what it reads, so it has to see each token at once."""
        return bool(self.stop_strings or self.toolset or self.is_steered)

    def fault_of(self, call: ToolCall) -> str | None:
        return form.fault(call.arguments) if (form := self.tool_forms.get(call.name)) else None


def compiles_grammar(request: Request) -> bool:
    """Validating such a request can be slow however short it is."""
    toolset = request.input.toolset if isinstance(request.input, Chat) else None
    return request.constraint is not None or bool(toolset and _held_tools(toolset))


def validate(request: Request, model: ServedModel, caller: Caller) -> ValidRequest:
    """Synchronous, and fit for a worker thread."""
    check_ids(model, request.stop_token_ids, "stop_token_ids")
    check_ids(model, list(request.logit_bias), "logit_bias")
    chat, format = request.input if isinstance(request.input, Chat) else None, model.format
    toolset = _usable_tools(chat.toolset) if chat else None
    forced = toolset is not None and toolset.mode == "required"
    constrained = forced or request.constraint is not None
    end_ids = (
        format.end_ids if chat else infilling_end_ids(model.tokenizer) if request.suffix else model.tokenizer.end_ids
    )
    stop_ids = _stop_ids(request, end_ids, constrained=constrained)
    prompts = _prompts(request, model, caller)
    prompt = prompts[0].text
    # Waiting for a block ahead of a constraint costs a round trip, so only a model that is likely to think gets it.
    may_think = bool(chat and model.settings.reasoning and (not constrained or format.expects_reasoning(prompt)))
    thinking = may_think and format.reasoning.opened_by(prompt)
    # Where the template opens a block whatever it is told, closing that at once is the only way to turn thinking off.
    must_close = thinking and chat is not None and chat.reasoning_effort == "none"
    return ValidRequest(
        prompts=prompts,
        prompt_entries=_prompt_entries(request, prompts),
        sampling=settle(request, model.defaults),
        stop_ids=stop_ids,
        stop_strings=[] if constrained else [stop for stop in request.stop if stop],
        open_ended=_is_open_ended(request, model, max(len(prompt.ids) for prompt in prompts)),
        min_tokens=request.min_tokens,
        is_chat=chat is not None,
        every_entry=model.settings.rollouts and request.token_ids,
        keeps_stop_string=request.keeps_stop_string,
        hides_control_tokens=request.hides_control_tokens,
        form=None if forced or request.constraint is None else prepare_form(request.constraint, "constraint"),
        toolset=toolset,
        tool_forms=arguments_forms(_held_tools(toolset)) if toolset else {},
        earlier_calls=sum(len(message.tool_calls) for message in chat.messages) if chat and toolset else 0,
        may_think=may_think,
        thinking=thinking,
        opens_answer=bool(
            constrained and chat and not chat.continue_final_message and format.lead_to_answer(prompt, thought=False)
        ),
        reasoning_budget=0 if must_close else request.reasoning_budget,
        field_names=_with_images(request.field_names) if request.images else request.field_names,
    )


def _with_images(names: Mapping[str, str]) -> Mapping[str, str]:
    """An engine's refusal of an image does not say which."""
    return {**names, "images": names.get("messages", "messages")}


def _stop_ids(request: Request, end_ids: frozenset[int], *, constrained: bool) -> frozenset[int]:
    """A constraint decides where the answer ends, so no stop cuts it short."""
    if not constrained:
        return frozenset(request.stop_token_ids).union(() if request.ignore_eos else end_ids)
    for field in ("ignore_eos", "min_tokens"):
        if getattr(request, field):
            raise bad_field(field, "cannot be combined with a constraint or a forced call, which decides the end")
    return end_ids


def _prompts(request: Request, model: ServedModel, caller: Caller) -> list[Prompt]:
    given = [request.input] if isinstance(request.input, Chat) else request.input
    if request.images and (request.echo or request.prompt_logprobs is not None):
        raise bad_field("prompt_logprobs", "cannot be combined with images: use /v1/likelihoods", code="unsupported")
    if request.images and request.prompt_limit:
        raise bad_field("prompt_limit", "cannot be combined with images", code="unsupported")
    if (choices := len(given) * request.n) > MAX_PROMPTS:
        raise bad_field("n", f"{choices} choices over all the prompts, and the most is {MAX_PROMPTS}")
    suffix = request.suffix
    inputs: Iterable[Input] = (with_suffix(model, each, suffix) for each in given) if suffix else given
    limit, context = request.prompt_limit, model.fleet.context_length
    if limit == -1:
        limit = context and max(1, context - (request.max_tokens or 1))
    make = partial(
        make_prompt,
        model,
        cache_salt=caller.cache_salt,
        add_special_tokens=request.add_special_tokens,
        echo=request.echo,
        last=limit,
    )
    if isinstance(chat := request.input, Chat):
        history = History(model, chat, caller, request.stop) if model.settings.rollouts else None
        return [make(chat, images=request.images, history=history)]
    return make_batch(map(make, inputs), "prompt")


def _prompt_entries(request: Request, prompts: Sequence[Prompt]) -> int:
    if not request.echo and request.prompt_logprobs is None:
        return 0
    alternatives = max(request.top_logprobs or 0, request.prompt_logprobs or 0)
    entries = sum(len(prompt.ids) for prompt in prompts) * request.n * (1 + alternatives)
    check_entries(entries, "prompt_logprobs", "ask for fewer prompts, choices or alternatives")
    return entries


def _is_open_ended(request: Request, model: ServedModel, prompt_tokens: int) -> bool:
    if request.max_tokens is not None and request.min_tokens > request.max_tokens:
        raise bad_field("min_tokens", f"is above the token limit of {request.max_tokens}")
    if request.max_tokens is None or request.clips_max_tokens:
        check_room(model, prompt_tokens, max(1, request.min_tokens), "messages")
        return True
    room = (model.fleet.context_length or 0) - prompt_tokens
    if request.max_tokens > room >= max(LEAST_ROOM, request.min_tokens):
        adjust("max_tokens", "max_tokens", f"is above the {room} tokens that the context has room for")
        return True
    check_room(model, prompt_tokens, request.max_tokens, "max_tokens")
    return False


def _held_tools(toolset: Toolset) -> list[Tool]:
    if toolset.mode == "required":
        return [tool for tool in toolset.tools if toolset.only in (None, tool.name)]
    return [tool for tool in toolset.tools if tool.strict and toolset.mode == "auto"]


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
