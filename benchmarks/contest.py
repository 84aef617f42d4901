"""Takes contestants through a load in turn, so that a change in the machine's speed falls on all alike."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from msgspec import Struct

from benchmarks.gateways import RECIPES, Recipe, started
from benchmarks.load import Load, Outcome, Station, run
from benchmarks.replies import WrongReplyError
from benchmarks.upstream import upstream

T = TypeVar("T")
Outcomes = dict[str, list[Outcome]]  # by contestant; empty for one that gave a wrong reply


class Settings(Struct, frozen=True):
    repeats: int = 3
    contestants: Sequence[str] = tuple(RECIPES)
    scale: float = 1.0  # of each load's size: below 1 for a quick look

    @property
    def rounds(self) -> int:
        """For loads that are over in seconds: many short turns follow the machine's drift better than a few long."""
        return 4 * self.repeats

    def sized(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def recipes(self, *wanted: str) -> dict[str, Recipe]:
        return {name: RECIPES[name] for name in wanted or RECIPES if name in self.contestants}


@asynccontextmanager
async def stations(recipes: Mapping[str, Recipe]) -> AsyncIterator[dict[str, Station]]:
    async with AsyncExitStack() as stack:
        url = stack.enter_context(upstream())
        yield {name: (await stack.enter_async_context(started(recipe, url)))[0] for name, recipe in recipes.items()}


def in_turns(contestants: list[T], rounds: int) -> Iterator[list[T]]:
    """Each round's order."""
    for number in range(rounds):
        first = number % len(contestants)
        yield contestants[first:] + contestants[:first]


async def contest(entries: Mapping[str, tuple[Station, Load]], repeats: int) -> Outcomes:
    outcomes: Outcomes = {name: [] for name in entries}
    failed: set[str] = set()
    for order in in_turns(list(entries), repeats):
        for name in [name for name in order if name not in failed]:
            try:
                outcomes[name].append(await run(*entries[name]))
            except WrongReplyError as error:
                print(f"{name} failed, and gets no figure: {error}", file=sys.stderr)
                outcomes[name].clear()
                failed.add(name)
    return outcomes


def samples(outcomes: Outcomes, figure: Callable[[Outcome], float]) -> dict[str, list[float]]:
    return {name: [figure(outcome) for outcome in runs] for name, runs in outcomes.items()}
