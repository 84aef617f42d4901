"""The figures of a comparison, and its verdict."""

from collections.abc import Iterator, Sequence
from math import exp
from statistics import fmean

from msgspec import Struct

from tokenway.gateway.commands.compare.scoring import Run
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.schema import TokenLabels


class Divergence(Struct, frozen=True):
    prompt: int  # counted from 1, like the next
    token: int
    after: str
    reference: str
    chosen: str


class Figures(Struct, frozen=True):
    engine: str
    agreement: float
    mean_diff: float
    max_diff: float
    perplexity: float
    tokens_per_second: float
    first_difference: Divergence | None


class Report(Struct, frozen=True):
    prompts: int
    tokens: int
    engines: Sequence[Figures]  # the reference first
    failures: Sequence[str]


class Thresholds(Struct, frozen=True):
    min_agreement: float | None
    max_mean_diff: float | None
    max_diff: float | None

    def __post_init__(self) -> None:
        if not 0 <= (self.min_agreement or 0) <= 1:
            raise ConfigError("--min-agreement is a share, from 0 to 1")

    def failures(self, figures: Figures) -> Iterator[str]:
        """Each test is written so that a NaN fails it."""
        name = figures.engine
        if self.min_agreement is not None and not figures.agreement >= self.min_agreement:
            yield f"{name}: top-1 agreement {figures.agreement:.4f} is below {self.min_agreement}"
        if self.max_mean_diff is not None and not figures.mean_diff <= self.max_mean_diff:
            yield f"{name}: mean difference {figures.mean_diff:.5f} is above {self.max_mean_diff}"
        if self.max_diff is not None and not figures.max_diff <= self.max_diff:
            yield f"{name}: largest difference {figures.max_diff:.5f} is above {self.max_diff}"


def summarise(engine: str, runs: Sequence[Run], reference: Sequence[Run], labels: TokenLabels) -> Figures:
    pairs = list(zip(runs, reference, strict=True))
    differences = [abs(a - b) for own, other in pairs for a, b in zip(own.logprobs, other.logprobs, strict=True)]
    return Figures(
        engine,
        agreement=fmean(a == b for own, other in pairs for a, b in zip(own.ids, other.ids, strict=True)),
        mean_diff=fmean(differences),
        max_diff=max(differences),
        perplexity=exp(-fmean(logprob for run in runs for logprob in run.logprobs)),
        tokens_per_second=sum(run.timed_tokens for run in runs) / sum(run.seconds for run in runs),
        first_difference=next(_divergences(pairs, labels), None),
    )


def _divergences(pairs: Sequence[tuple[Run, Run]], labels: TokenLabels) -> Iterator[Divergence]:
    for number, (own, reference) in enumerate(pairs, 1):
        for i, (chosen, wanted) in enumerate(zip(own.ids, reference.ids, strict=True)):
            if chosen != wanted:
                before = b"".join(bytes(labels[token][1]) for token in reference.ids[:i]).decode(errors="replace")
                yield Divergence(number, i + 1, before[-40:], labels[wanted][0], labels[chosen][0])


def table(report: Report) -> str:
    width = max(len(each.engine) for each in report.engines)
    lines = [
        f"{report.prompts} prompts, {report.tokens} tokens. The first engine is the reference.",
        "",
        f"{'engine':{width}}    top-1  mean diff   max diff  perplexity  tokens/s",
        *(
            f"{each.engine:{width}} {each.agreement:8.1%} {each.mean_diff:10.5f} {each.max_diff:10.5f}"
            f" {each.perplexity:11.4f} {each.tokens_per_second:9.1f}"
            for each in report.engines
        ),
        "",
    ]
    for each in report.engines[1:]:
        if at := each.first_difference:
            lines.append(
                f"{each.engine} first parts at prompt {at.prompt}, token {at.token}: "
                f"after {at.after!r} it says {at.chosen!r} for {at.reference!r}"
            )
        else:
            lines.append(f"{each.engine} chooses the same token everywhere")
    return "\n".join([*lines, *(f"FAILED {failure}" for failure in report.failures)])
