"""Times a model's steps once, at load, to learn which drafts pay.

No rule would do: a second token adds a tenth to a step on one processor and file, and trebles it on another.
"""

import time

import numpy as np

from tokenway.backends.local.drafts import StepCosts
from tokenway.backends.local.model import Model, Span
from tokenway.backends.local.picks import Pick

FEW_TOKENS = (1, 2, 3, 4, 5, 6, 7, 8)  # each is timed, since kernels work in tiles: 8 can be quicker than 6
MANY_TOKENS = (16, 32, 64, 128, 256)  # timed for as long as a step costs less than two steps of one token


def measure_step_costs(model: Model) -> StepCosts:
    """The cache must be empty. Noise only ever adds time, which for one token would make every draft seem cheap."""
    if not model.limits.draft_tokens:
        return StepCosts()
    most = min(model.limits.context_length, model.limits.batch_tokens + len(FEW_TOKENS))
    seconds = {1: min(_time_step(model, 1) for _ in range(3))}
    for tokens in (count for count in FEW_TOKENS[1:] + MANY_TOKENS if count <= most):
        seconds[tokens] = _time_step(model, tokens)
        if tokens >= FEW_TOKENS[-1] and seconds[tokens] > 2 * seconds[1]:
            break
    for tokens, larger in zip(seconds, [*list(seconds)[1:], None], strict=True):
        if larger is None or seconds[tokens] > seconds[larger]:
            seconds[tokens] = min(seconds[tokens], _time_step(model, tokens))
    seconds[1] = min(seconds.values())
    return StepCosts(tuple(seconds), tuple(seconds.values()))


def _time_step(model: Model, tokens: int) -> float:
    ids = [token % model.vocabulary_size for token in range(tokens)]  # unlike ones, which reach unlike experts
    began = time.perf_counter()
    model.pick([Span(0, 0, ids, tokens, np.arange(tokens))], [Pick(0, None, model.vocabulary_size)] * tokens)
    seconds = time.perf_counter() - began
    model.truncate(0, 0)
    return seconds
