"""What a part of the benchmark finds, and whether that meets its targets."""

from math import exp, log, sqrt
from statistics import fmean, median, stdev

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
    paired: bool = False  # the nth samples of tokenway and of a peer that has as many come from one round

    def figure(self, contestant: str) -> float | None:
        samples = self.samples.get(contestant)
        return median(samples) if samples else None

    def reached(self, target: Target) -> float | None:
        """What to hold against the target's limit, if both sides have a figure."""
        if ratios := self._log_ratios(target):
            return exp(fmean(ratios))
        ours, theirs = self.figure(OURS), 1.0 if target.peer is None else self.figure(target.peer)
        return ours / theirs if ours is not None and theirs else None

    def uncertainty(self, target: Target) -> float | None:
        """Of `reached`, as a fraction of it: two standard errors."""
        ratios = self._log_ratios(target)
        return 2 * stdev(ratios) / sqrt(len(ratios)) if ratios else None

    def _log_ratios(self, target: Target) -> list[float]:
        """One for each round: the machine's speed drifts, and within a round it cancels."""
        ours, theirs = self.samples.get(OURS, []), self.samples.get(target.peer or "", [])
        is_paired = self.paired and len(ours) == len(theirs) > 1
        return [log(one / other) for one, other in zip(ours, theirs, strict=True)] if is_paired else []

    def meets(self, target: Target) -> bool:
        reached = self.reached(target)
        return reached is not None and (reached >= target.limit if target.at_least else reached <= target.limit)
