"""What a part of the benchmark finds, and whether that meets its targets."""

from statistics import median

from msgspec import Struct

OURS = "tokenway"


class Target(Struct, frozen=True):
    peer: str | None  # None bounds tokenway's own figure
    limit: float  # on tokenway's figure divided by the peer's
    at_least: bool = False


class Comparison(Struct):
    work: str
    unit: str
    samples: dict[str, list[float]]  # by contestant, one for each repeat; empty if it failed
    targets: list[Target] = []

    def figure(self, contestant: str) -> float | None:
        samples = self.samples.get(contestant)
        return median(samples) if samples else None

    def reached(self, target: Target) -> float | None:
        """What to hold against the target's limit, if both sides have a figure."""
        ours, theirs = self.figure(OURS), 1.0 if target.peer is None else self.figure(target.peer)
        return ours / theirs if ours is not None and theirs else None

    def meets(self, target: Target) -> bool:
        reached = self.reached(target)
        return reached is not None and (reached >= target.limit if target.at_least else reached <= target.limit)
