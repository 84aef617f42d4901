"""Takes contestants through a load in turn, so that a change in the machine's speed falls on all alike."""

import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import Struct

from benchmarks.gateways import RECIPES, Recipe, started
from benchmarks.load import Load, Outcome, Station, run
from benchmarks.replies import WrongReplyError
from benchmarks.upstream import upstream

Outcomes = dict[str, list[Outcome]]  # by contestant; empty for one that gave a wrong reply


class Settings(Struct, frozen=True):
    repeats: int = 3
    contestants: Sequence[str] = tuple(RECIPES)
    scale: float = 1.0  # of each load's size: below 1 for a quick look

    def sized(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def recipes(self, *wanted: str) -> dict[str, Recipe]:
        return {name: RECIPES[name] for name in wanted or RECIPES if name in self.contestants}


@asynccontextmanager
async def stations(recipes: Mapping[str, Recipe]) -> AsyncIterator[dict[str, Station]]:
    async with AsyncExitStack() as stack:
        url = stack.enter_context(upstream())
        yield {name: (await stack.enter_async_context(started(recipe, url)))[0] for name, recipe in recipes.items()}


async def contest(entries: Mapping[str, tuple[Station, Load]], repeats: int) -> Outcomes:
    outcomes: Outcomes = {name: [] for name in entries}
    order = list(entries)
    for _ in range(repeats):
        for name in list(order):
            try:
                outcomes[name].append(await run(*entries[name]))
            except WrongReplyError as error:
                print(f"{name} failed, and gets no figure: {error}", file=sys.stderr)
                outcomes[name].clear()
                order.remove(name)
        order = order[1:] + order[:1]
    return outcomes


def samples(outcomes: Outcomes, figure: Callable[[Outcome], float]) -> dict[str, list[float]]:
    return {name: [figure(outcome) for outcome in runs] for name, runs in outcomes.items()}
