"""The last guard: an answer that lacks the promised form is an error, never a normal finish."""

import asyncio
import json
from collections.abc import Sequence

from tokenway.backends import Constraint
from tokenway.gateway.core.plan import Plan
from tokenway.gateway.errors import ApiError
from tokenway.gateway.schema import ToolCall
from tokenway.gateway.text.constraints.checks import conforms


async def check_answer(constraint: Constraint, text: str) -> None:
    """A remote engine's grammar may skip a keyword."""
    await _check(constraint, text, "the engine's answer does not fit the constraint, so it cannot enforce this one")


async def check_calls(plan: Plan, calls: Sequence[ToolCall]) -> None:
    """No grammar holds a call that the model chose to make."""
    if plan.strict_calls and plan.toolset:
        strict = {tool.name for tool in plan.toolset.tools if tool.strict}
        for call in calls:
            if call.name in strict:
                fault = f"the model's call to the strict tool {call.name!r} does not fit its schema: ask again"
                text = f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'
                await _check(plan.strict_calls, text, f"{fault}, or force the call with `tool_choice`")


async def _check(constraint: Constraint, text: str, fault: str) -> None:
    if not await asyncio.to_thread(conforms, constraint, text):
        raise ApiError(fault, status=502, code="constraint_not_enforced")
