import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.local.toys import END, Driver, ToyModel, logits_after
from tokenway.backends import Constraint, Sampling
from tokenway.backends.local.lookup import Lookup

GREEDY = Sampling(temperature=0)
TEXT = list(b"It was the best of times, it was the worst of crimes; a quick brown fox jumps over my lazy dog.")
KEYS = ["customer_shipping_address", "is_gift_wrapped_in_paper"]
SCHEMA = {"type": "object", "properties": {key: {"type": "boolean"} for key in KEYS}, "required": KEYS}
FORM = Constraint("json_schema", json.dumps(SCHEMA | {"additionalProperties": False}))


class Copier(ToyModel):
    """Leans to the token that came `TEXT`'s length ago. Every earlier token still moves its logits."""

    lean = 30

    def logits(self, tokens):
        logits = logits_after(tokens)
        logits[tokens[-len(TEXT)] if len(tokens) >= len(TEXT) else 0] += self.lean
        return logits


class Fumbler(Copier):
    lean = 13


def run(model, **fields):
    driver = Driver(model)
    step = driver.result(driver.add(**{"prompt": TEXT, "top_logprobs": 2, "sampling": GREEDY} | fields))
    step.cached_tokens = 0
    return step


samplings = st.builds(
    Sampling,
    seed=st.integers(0, 50),
    temperature=st.sampled_from([0, 1]),
    frequency_penalty=st.sampled_from([0, 0.4]),
    repetition_penalty=st.sampled_from([1, 1.1]),
)
requests = st.fixed_dictionaries(
    {
        "sampling": samplings,
        "max_tokens": st.integers(1, 90),
        "stop_ids": st.sampled_from([frozenset({END}), frozenset({END, ord(";")})]),
        "constraint": st.sampled_from([None, None, FORM, Constraint("regex", "[A-Za-z ,]+; a quack[a-z ]*")]),
    }
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(requests, min_size=1, max_size=4), st.sampled_from([190, 2000]), st.sampled_from([1, 7, 15]))
def test_drafts_change_no_token_and_no_logprob(together, cache_tokens, draft_tokens):
    driver = Driver(Fumbler(context_length=190, cache_tokens=cache_tokens, draft_tokens=draft_tokens, step_cost=100))
    jobs = [driver.add(prompt=TEXT, top_logprobs=2, **fields) for fields in together]
    for job, fields in zip(jobs, together, strict=True):
        found = driver.result(job)
        found.cached_tokens = 0
        assert found == run(Fumbler(), **fields)
    assert driver.result(driver.add(prompt=[3] * (cache_tokens - 1), max_tokens=1)).finish == "length"  # none leaked


def test_a_quotation_takes_few_steps():
    model = Copier(draft_tokens=7, batch_tokens=256)
    assert run(model, max_tokens=80).ids == TEXT[:80]
    assert len(model.steps) <= 20


def test_what_a_grammar_forces_takes_few_steps():
    model = ToyModel(draft_tokens=7, batch_tokens=256)
    step = run(model, prompt=[1], max_tokens=400, constraint=FORM)
    assert list(json.loads(bytes(step.ids))) == KEYS
    assert len(model.steps) < len(step.ids) / 2


def test_drafting_stops_when_its_guesses_keep_failing():
    class Tease(ToyModel):
        """Repeats a phrase, and always goes on from it in a new way."""

        def logits(self, tokens):
            logits = np.zeros(self.vocabulary_size, np.float32)
            logits[len(tokens) % 5 or 10 + len(tokens) // 5] = 1
            return logits

    model = Tease(draft_tokens=7)
    step = run(model, prompt=[1], max_tokens=500)
    wasted = [
        sum(span.end for span in spans) - later[0].start
        for spans, later in zip(model.steps, model.steps[1:], strict=False)
    ]
    assert len(step.ids) == 500
    assert sum(wasted[: len(wasted) // 2]) > 0
    assert sum(wasted[len(wasted) // 2 :]) == 0


def test_a_full_batch_on_a_cpu_drafts_only_what_is_nearly_sure():
    def drafted(jobs):
        model = Fumbler(draft_tokens=7, max_concurrency=16, cache_tokens=4000)
        driver = Driver(model)
        for job in [driver.add(prompt=TEXT, max_tokens=60, sampling=Sampling(seed=seed)) for seed in range(jobs)]:
            driver.result(job)
        return np.mean(
            [span.outputs - 1 for spans in model.steps if len(spans) == jobs for span in spans if span.outputs]
        )

    assert drafted(16) < drafted(1) / 4


def test_a_sequence_is_computed_again_if_a_wrong_draft_cost_it_its_window():
    model = Fumbler(draft_tokens=7)
    model.holds = lambda slot, length: False
    fields = {"max_tokens": 60, "sampling": Sampling(seed=1)}
    assert run(model, **fields) == run(Fumbler(), **fields)
    assert sum(span.start == 0 for spans in model.steps for span in spans) > 1


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5, 1]),
        ([1, 2, 3, 4, 7, 9, 3, 4, 8, 1, 2, 3, 4], [7, 9, 3, 4]),  # the longest match, and not the latest
        ([5, 6, 5, 6], [5, 6, 5, 6]),
        ([1, 2, 3, -77, -77, 1, 2], [3]),  # up to an image
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
)
def test_guesses_follow_the_longest_earlier_match(tokens, guesses):
    assert [token for token, _ in islice(Lookup(tokens).guesses(), 4)] == guesses
