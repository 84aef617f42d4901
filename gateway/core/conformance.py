"""The last guard: an answer that lacks the promised form is an error, never a normal finish."""

import asyncio
from collections.abc import Iterable

from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.errors import BadAnswerError
from tokenway.gateway.events import Call, Event
from tokenway.gateway.text.constraints.forms import Form


async def check_answer(form: Form, text: str) -> None:
    """A grammar may have held only part of it."""
    if fault := await asyncio.to_thread(form.fault, text):
        raise misfit(f"the answer does not fit the constraint: {fault}")


async def check_calls(request: ValidRequest, events: Iterable[Event]) -> None:
    for call in (event.call for event in events if isinstance(event, Call)):
        if fault := await asyncio.to_thread(request.fault_of, call):
            raise misfit(f"the call to {call.name!r:.100} does not fit the tool's schema: {fault}")


def misfit(message: str) -> BadAnswerError:
    return BadAnswerError(message, code="constraint_not_enforced")
