import json
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.local.toys import END, Driver, ToyModel, logits_after
from tokenway.backends import Constraint, Sampling, TokenRequest
from tokenway.backends.local import step_costs
from tokenway.backends.local.drafts import Draft, StepCosts, worthwhile
from tokenway.backends.local.engine import Engine
from tokenway.backends.local.job import Job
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
    driver = Driver(Fumbler(context_length=190, cache_tokens=cache_tokens, draft_tokens=draft_tokens))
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
        """Repeats a phrase, at first exactly, and then with a new last word each time."""

        def logits(self, tokens):
            logits = np.zeros(self.vocabulary_size, np.float32)
            logits[len(tokens) % 5 or max(20, len(tokens) // 5)] = 1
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


GENTLE = StepCosts((1, 2, 4, 8), (1, 1.2, 1.6, 2.4))
STEEP = StepCosts((1, 2, 7, 8), (1, 3.6, 7, 5.5))


@pytest.mark.parametrize(
    ("costs", "chances", "other_tokens", "counts"),
    [
        (GENTLE, [[0.9, 0.8, 0.2]], 1, [2]),
        (GENTLE, [[0.9, 0.8, 0.2], [], [1, 1, 0.3]], 3, [2, 0, 2]),
        (GENTLE, [[1, 1, 1]] * 8, 8, [0] * 8),  # a full batch has no idle arithmetic
        (STEEP, [[1, 1, 1]], 1, [0]),
        (STEEP, [[1] * 7], 1, [7]),
        (STEEP, [[0.7] * 7], 1, [0]),
    ],
)
def test_only_what_pays_on_this_machine_is_drafted(costs, chances, other_tokens, counts):
    taken = worthwhile([Draft(chances=own) for own in chances], other_tokens, costs)
    assert [taken[index] for index in range(len(chances))] == counts


@pytest.mark.parametrize(("per_token", "most"), [(2, 8), (0.03, 64), (0, 256)])
def test_steps_are_timed_up_to_the_size_where_each_token_takes_its_share(monkeypatch, per_token, most):
    model = ToyModel(draft_tokens=7, batch_tokens=256)
    monkeypatch.setattr(model, "logits", lambda tokens: np.zeros(model.vocabulary_size))
    clock = SimpleNamespace(perf_counter=lambda: len(model.steps) + per_token * model.computed)
    monkeypatch.setattr(step_costs, "time", clock)
    costs = step_costs.measure_step_costs(model)
    assert costs.tokens[-1] == most
    assert costs.of(np.array([1, 6, most])) == pytest.approx([1 + per_token * tokens for tokens in (1, 6, most)])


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


def test_an_engine_that_was_waited_for_times_its_steps_later_and_keeps_its_cache():
    model = ToyModel(draft_tokens=7, batch_tokens=256)
    model.step_costs, model.is_untimed = StepCosts(), True
    engine = Engine(model)

    def run():
        engine.add(Job(TokenRequest(prompt=list(range(1, 9)), max_tokens=1, sampling=GREEDY), model.vocabulary_size))
        ((_, step),) = engine.step()
        return step

    first = run()
    assert len(model.steps) == 1
    while engine.has_chores:
        engine.do_chore()
    assert len(model.step_costs.tokens) >= 8
    again = run()
    assert again.ids == first.ids
    assert again.cached_tokens == 7
