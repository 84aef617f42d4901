"""The last guard: an answer that lacks the promised form is an error, never a normal finish."""

from collections.abc import Iterable

from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import BadAnswerError
from tokenway.gateway.events import Call, Event
from tokenway.gateway.text.constraints.forms import Form


async def check_answer(form: Form, text: str, caller: Caller) -> None:
    """A grammar may have held only part of it."""
    if fault := await caller.offload(form.fault, text):
        raise misfit(f"the answer does not fit the constraint: {fault}")


async def check_calls(request: ValidRequest, events: Iterable[Event], caller: Caller) -> None:
    for call in (event.call for event in events if isinstance(event, Call)):
        if fault := await caller.offload(request.fault_of, call):
            raise misfit(f"the call to {call.name!r:.100} does not fit the tool's schema: {fault}")


def misfit(message: str) -> BadAnswerError:
    return BadAnswerError(message, code="constraint_not_enforced")
