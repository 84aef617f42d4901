"""Chooses the next token: bias, penalties, grammar, temperature, min_p, top_k, top_p, in that order."""

import secrets
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenway.backends.interface import Sampling
from tokenway.backends.local.logprobs import best_ids, largest
from tokenway.backends.local.model import Logits

GREEDY_BELOW = 1e-6  # a temperature under the rounding error of a logit
BLOCK = 256
LOGIT_LIMIT = 1e30  # keeps extreme penalties finite, also after the division by temperature


class Sampler:
    """Its state is a function of the prompt and the answer so far, so a resumed request goes on exactly."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], generated: Sequence[int]) -> None:
        self._sampling = sampling
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._position = len(generated)
        self._counts = Counter(generated)
        self._seen = {*prompt, *generated} if sampling.repetition_penalty != 1 else set()
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        largest(logits)
        logits = self._adjusted(logits)
        if allowed is not None:
            logits = np.where(allowed[: len(logits)], logits.clip(min=-LOGIT_LIMIT), -np.inf)
        if self._sampling.temperature < GREEDY_BELOW or self._sampling.top_k == 1:
            token = int(logits.argmax())
        else:
            token = draw(self._weights(logits), np.random.default_rng([self._seed, self._position]))
        self._position += 1
        self._counts[token] += 1
        self._seen.add(token)
        return token

    def _adjusted(self, logits: Logits) -> Logits:
        sampling = self._sampling
        logits = logits.copy()
        logits[self._biased] += self._biases
        if (penalty := sampling.repetition_penalty) != 1:
            ids = np.fromiter(self._seen, np.int64)
            seen = logits[ids].astype(np.float64)
            with np.errstate(over="ignore"):
                logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-LOGIT_LIMIT, LOGIT_LIMIT)
        if sampling.frequency_penalty or sampling.presence_penalty:
            ids, counts = np.fromiter(self._counts, np.int64), np.fromiter(self._counts.values(), np.float32)
            logits[ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        return logits

    def _weights(self, logits: Logits) -> Logits:
        """Probabilities up to a factor, the largest being 1, with zero for what the filters remove."""
        sampling = self._sampling
        with np.errstate(over="ignore"):
            weights: Logits = np.exp((logits - logits.max()) / min(sampling.temperature, LOGIT_LIMIT))
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        if 0 < sampling.top_k < len(weights):
            kept = best_ids(logits, sampling.top_k)
            weights, unfiltered = np.zeros_like(weights), weights
            weights[kept] = unfiltered[kept]
        if sampling.top_p < 1:
            weights *= weights >= nucleus_floor(weights, sampling.top_p)
        return weights


def nucleus_floor(weights: Logits, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens lighter than this hold less than 1 - top_p between them, so they need no sorting.
    heavy = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(np.searchsorted(np.cumsum(heavy, dtype=np.float64), top_p * total))
    return float(heavy[min(last, len(heavy) - 1)])


def draw(weights: Logits, random: np.random.Generator) -> int:
    """An exponential race between blocks of ids, then one within the winning block.

    The rounding of logits varies with the batch. It changes a race only in a near tie, whereas it would move every
    boundary of a cumulative sum. Two rounds need a few hundred random numbers in place of one for each token.
    """

    def race(entrants: Logits) -> int:
        return int((entrants / random.standard_exponential(len(entrants))).argmax())

    start = BLOCK * race(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
    return start + race(weights[start : start + BLOCK])
