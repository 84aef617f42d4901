"""The last guard: an answer that breaks its constraint is an error, never a normal finish.

The error says whose fault that is. It is an engine's only if the answer breaks the part that the engine was to enforce.
"""

from collections.abc import Iterable

from tokenway.gateway.core.context import Context
from tokenway.gateway.core.generating.transcript import Transcript
from tokenway.gateway.core.generating.validation import ValidRequest
from tokenway.gateway.errors import BadAnswerError, UnenforceableError
from tokenway.gateway.events import Call, Event
from tokenway.gateway.fleet import TokenSequence

_CODE = "constraint_not_enforced"


async def check_content(
    sequence: TokenSequence, transcript: Transcript, request: ValidRequest, context: Context
) -> None:
    """Raises BadAnswerError unless a finished answer fits its constraint, or is cut short, or is a call."""
    if not request.is_constrained or transcript.finish == "length":
        return
    start = transcript.constrained_from
    if start is None and transcript.has_called:
        return
    constraint = request.content_constraint
    if start is None or constraint is None:
        raise not_enforced("the model ended its turn without the answer or the call that was asked for")

    ids = [token for token in sequence.ids[start : transcript.length] if token not in request.stop_ids]
    text = context.model.tokenizer.spell(ids).decode(errors="replace")
    if fault := await context.caller.offload(constraint.fault, text):
        message = f"the answer does not fit the constraint: {fault}"
        grammar_allows_it = await context.caller.offload(constraint.grammar_allows, text)
        raise _unenforceable(message, constraint.param) if grammar_allows_it else not_enforced(message)


async def check_calls(events: Iterable[Event], transcript: Transcript, request: ValidRequest, context: Context) -> None:
    """Raises BadAnswerError if one of these events is a call that breaks the schema of a strict or forced tool."""
    for event in events:
        if not isinstance(event, Call):
            continue
        call = event.call
        if fault := await context.caller.offload(request.fault_of, call):
            message = f"the call to {call.name!r:.100} does not fit the tool's schema: {fault}"
            constraint = request.tool_constraints[call.name]
            had_no_grammar = not transcript.has_forced_calls
            if had_no_grammar or await context.caller.offload(constraint.grammar_allows, call.arguments):
                raise _unenforceable(message, constraint.param)
            raise not_enforced(message)


def not_enforced(message: str) -> BadAnswerError:
    """The error for an engine that has not done what it declares."""
    return BadAnswerError(message, code=_CODE)


def _unenforceable(message: str, param: str) -> UnenforceableError:
    return UnenforceableError(f"{message}, which no engine of this model could enforce here", param=param, code=_CODE)
