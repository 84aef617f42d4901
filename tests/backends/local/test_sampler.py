import numpy as np
import pytest

from tests.backends.local.toys import logits_after
from tokenway.backends import Sampling
from tokenway.backends.local.logprobs import score
from tokenway.backends.local.sampler import Sampler, sample

pytestmark = pytest.mark.filterwarnings("error")

IDS = [3, 255, 256, 599]  # in three blocks of the draw, the last of them short
PROBABILITIES = np.array([0.5, 0.3, 0.15, 0.05])


def four_token_logits():
    logits = np.full(600, -np.inf, np.float32)
    logits[IDS] = np.log(PROBABILITIES)
    return logits


def draws(logits, count, prompt=(0,), generated=(), **settings):
    sampler = Sampler(Sampling(**{"seed": 1} | settings), prompt, generated)
    tokens = []
    for _ in range(count):
        tokens.append(sample(logits, sampler.draw()))
        sampler.record(tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_k": 10**9}, PROBABILITIES),
        ({"top_p": 0.81}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.79}, [0.5, 0.3, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
        ({"logit_bias": {3: -100, 599: np.log(2)}}, [0, 0.3, 0.15, 0.1]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(settings, weights):
    counts = np.bincount(draws(four_token_logits(), 2000, **settings), minlength=600)
    assert set(np.flatnonzero(counts)) == {token for token, weight in zip(IDS, weights, strict=True) if weight}
    assert counts[IDS] / 2000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": t} for t in (0, 1e-300, 1e-9, 2e-6)] + [{"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_settings_choose_the_best_token(settings):
    logits = logits_after([1])
    assert set(draws(logits, 20, **settings)) == {logits.argmax()}


@pytest.mark.parametrize("penalty", [1e-308, 1e308])
@pytest.mark.parametrize("temperature", [2e-6, 1, 1e300])
def test_an_extreme_penalty_stays_finite(penalty, temperature):
    logits = np.array([2, 0, -2, 1], np.float32)
    tokens = draws(logits, 1, prompt=[0, 1, 2], repetition_penalty=penalty, temperature=temperature, top_k=2)
    assert tokens[0] in ({0, 3} if penalty < 1 else {0, 1, 3})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(settings, expected):
    assert draws(np.array([3, 2, 0], np.float32), 4, prompt=[0], temperature=0, **settings) == expected


def test_a_resumed_sampler_goes_on_exactly():
    settings = {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.3, "top_p": 0.9}
    whole = draws(logits_after([1]), 30, **settings)
    assert draws(logits_after([1]), 18, generated=whole[:12], **settings) == whole[12:]


def test_draws_differ_between_seeds_and_without_one():
    flat = np.zeros(1000, np.float32)
    assert len({tuple(draws(flat, 8, seed=seed)) for seed in (0, 1, 2**63 - 1, None, None)}) == 5


def test_rounding_noise_in_the_logits_does_not_change_the_draws():
    logits = logits_after([1], 20000) / 3
    noisy = logits + 1e-4 * logits_after([2], 20000)
    assert draws(logits, 300) == draws(noisy, 300)


@pytest.mark.parametrize("top", [0, 1, 20, 100, 990])
def test_a_score_is_the_log_softmax_and_lists_no_padding(top):
    logits = logits_after([1], 1000).round(1)  # with ties
    logits[995] = 20
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    best = np.argsort(-logits[:990], kind="stable")[:top]
    found = score(logits, 5, top, 990)
    assert found.logprob == pytest.approx(expected[5], abs=1e-5)
    assert [token for token, _ in found.top] == best.tolist()
    assert [logprob for _, logprob in found.top] == pytest.approx(expected[best], abs=1e-5)
