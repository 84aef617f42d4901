"""Tokens that probably come next. One step checks them all, and keeps those that plain decoding would have chosen.

Nothing here looks at a clock: a request that runs alone is computed in the same steps every time, to the last bit.
"""

from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from tokenway.backends.local.arrays import Allowed

if TYPE_CHECKING:
    from tokenway.backends.local.grammar import Grammar

LEAST_CHANCE = 0.5


class Draft(Struct, frozen=True):
    tokens: list[int] = []
    allowed: list[Allowed | None] = []  # after each token


def least_chance(jobs: int, step_cost: int) -> float:
    """A drafted token takes the time of any other in the step, so it must yield more than the step's average does."""
    return max(LEAST_CHANCE, (jobs + 1) / (jobs + step_cost))


def write_draft(
    guesses: Iterator[tuple[int, float]], grammar: "Grammar | None", stop_ids: Container[int], most: int, least: float
) -> Draft:
    """What the grammar forces, and guesses for as long as the chance that all are right is at least `least`."""
    draft, chance = Draft(), 1.0
    while len(draft.tokens) < most and not (grammar and grammar.finished):
        token, odds = next(guesses, (0, 0.0))
        if grammar and grammar.forced is not None:
            guesses = guesses if token == grammar.forced else iter(())
            token, odds = grammar.forced, 1.0
        chance *= odds
        if chance < least or token in stop_ids or (grammar and not grammar.allows(token)):
            break
        if grammar:
            grammar.consume([token])
        draft.tokens.append(token)
        draft.allowed.append(grammar.allowed if grammar else None)
    if grammar and draft.tokens:
        grammar.roll_back(len(draft.tokens))
    return draft
