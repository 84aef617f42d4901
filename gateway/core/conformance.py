"""The last guard: an answer that lacks the promised form is an error, never a normal finish."""

import asyncio
import json
from collections.abc import Iterable

from tokenway.backends import Constraint
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.errors import BadAnswerError
from tokenway.gateway.events import Call, Event
from tokenway.gateway.text.constraints.checks import conforms


async def check_constrained(request: ValidRequest, written: bytes) -> None:
    """A remote engine's grammar may skip a keyword."""
    assert request.constraint
    fault = "the engine's answer does not fit the constraint, so it cannot enforce this one"
    await _check(request.constraint, written.decode(errors="replace"), fault)


async def check_calls(request: ValidRequest, events: Iterable[Event]) -> None:
    """No grammar holds a call that the model chose to make."""
    assert request.strict_calls and request.toolset
    for call in (event.call for event in events if isinstance(event, Call)):
        if any(tool.strict and tool.name == call.name for tool in request.toolset.tools):
            fault = f"the model's call to the strict tool {call.name!r} does not fit its schema: ask again"
            text = f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'
            await _check(request.strict_calls, text, f"{fault}, or force the call with `tool_choice`")


async def _check(constraint: Constraint, text: str, fault: str) -> None:
    if not await asyncio.to_thread(conforms, constraint, text):
        raise BadAnswerError(fault, code="constraint_not_enforced")
