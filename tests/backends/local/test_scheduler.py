import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.local.toys import Driver, ToyModel
from tokenway.backends import EngineError, Sampling
from tokenway.backends.local.scheduler import MAX_SCORED_ROWS

GREEDY = Sampling(temperature=0)
POISON = 255


def alone(**fields):
    driver = Driver(ToyModel(batch_tokens=512))
    return driver.result(driver.add(**fields))


@st.composite
def requests(draw):
    prompt = [1] * draw(st.sampled_from([0, 9, 20])) + draw(st.lists(st.integers(1, 2), min_size=2, max_size=8))
    scored = draw(st.none() | st.integers(1, len(prompt) - 1))
    return {
        "prompt": prompt,
        "generated": draw(st.lists(st.integers(1, 2), max_size=2)),
        "max_tokens": draw(st.integers(0 if scored else 1, 10)),
        "score_prompt_from": scored,
        "top_logprobs": 1,
        "sampling": Sampling(seed=draw(st.integers(0, 2))),
    }


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    arrivals=st.lists(st.tuples(requests(), st.integers(0, 3), st.sampled_from([False] * 4 + [True])), max_size=10),
    cache_tokens=st.sampled_from([40, 55, 400]),
    batch_tokens=st.sampled_from([1, 7, 64]),
    max_concurrency=st.integers(1, 4),
    reuses_prefixes=st.booleans(),
)
def test_an_answer_does_not_depend_on_its_neighbours_or_on_the_room_in_the_cache(arrivals, **limits):
    driver = Driver(ToyModel(context_length=40, **limits))
    jobs = []
    for fields, pause, cancel in arrivals:
        jobs.append(driver.add(**fields))
        driver.step(pause)
        jobs[-1].cancelled = cancel
    for job, (fields, _, cancel) in zip(jobs, arrivals, strict=True):
        if not cancel:
            found = driver.result(job)
            found.cached_tokens = 0
            assert found == alone(**fields)
    # No cell has leaked if the whole cache can still be filled.
    assert driver.result(driver.add(prompt=[3] * (limits["cache_tokens"] - 1), max_tokens=1)).finish == "length"


def test_a_long_prompt_is_read_in_chunks_while_a_running_stream_gets_a_token_every_step():
    model = ToyModel(batch_tokens=32)
    driver = Driver(model)
    stream = driver.add(prompt=[1], max_tokens=100)
    driver.step()
    long = driver.add(prompt=[2] * 320, max_tokens=1)
    driver.step(10)
    assert len(driver.outcomes[stream]) == 11
    assert [len(spans[1].ids) for spans in model.steps[1:]] == [32] * 10
    assert driver.outcomes[long][0].finish == "length"


def test_requests_beyond_the_concurrency_wait_their_turn():
    driver = Driver(ToyModel(max_concurrency=2))
    jobs = [driver.add(prompt=[token], max_tokens=3) for token in range(3)]
    driver.step(4)
    assert [len(driver.outcomes[job]) for job in jobs] == [3, 3, 1]


def test_the_next_turn_of_a_chat_computes_only_what_is_new():
    model = ToyModel()
    driver = Driver(model)
    prompt = list(range(50))
    first = driver.result(driver.add(prompt=prompt, max_tokens=10))
    second = driver.result(driver.add(prompt=[*prompt, *first.ids, 7, 8], max_tokens=1))
    assert (first.cached_tokens, second.cached_tokens, model.computed) == (0, 59, 62)


def test_a_chat_keeps_its_history_when_another_borrows_its_beginning():
    driver = Driver(ToyModel())
    for prompt in ([1] * 20 + [2] * 20, [1] * 20 + [3] * 20):
        driver.result(driver.add(prompt=prompt, max_tokens=1))
    assert driver.result(driver.add(prompt=[1] * 20 + [2] * 21, max_tokens=1)).cached_tokens == 40


def test_choices_that_arrive_together_compute_and_store_their_prompt_once():
    model = ToyModel(context_length=130, cache_tokens=130)
    driver = Driver(model)
    jobs = [driver.add(prompt=list(range(100)), max_tokens=5) for _ in range(4)]
    assert [driver.result(job).cached_tokens for job in jobs] == [0, 99, 99, 99]
    assert model.computed == 99 + 4 * 5
    assert max(map(len, model.steps)) == 4


def test_candidates_that_arrive_together_compute_their_prompt_once():
    model = ToyModel()
    driver = Driver(model)
    scoring = {"max_tokens": 0, "top_logprobs": 0, "score_prompt_from": 100}
    jobs = [driver.add(prompt=[*range(100), label, label], **scoring) for label in range(10)]
    assert [len(driver.result(job).prompt_scores) for job in jobs] == [2] * 10
    assert model.computed == 99 + 10 * 2


def test_a_prefix_that_has_left_the_sliding_window_is_computed_again():
    model = ToyModel()
    model.holds = lambda slot, length: False
    driver = Driver(model)
    jobs = [driver.add(prompt=list(range(50)), max_tokens=20) for _ in range(2)]
    assert [driver.result(job).cached_tokens for job in jobs] == [0, 0]
    assert max(map(len, model.steps)) == 2


def test_scoring_a_long_prompt_holds_a_bounded_number_of_rows():
    model = ToyModel(batch_tokens=512)
    driver = Driver(model)
    jobs = [driver.add(prompt=[n] * 400, max_tokens=0, top_logprobs=0, score_prompt_from=1) for n in range(2)]
    assert [len(driver.result(job).prompt_scores) for job in jobs] == [399, 399]
    assert max(sum(span.outputs for span in spans) for spans in model.steps) == MAX_SCORED_ROWS


def test_the_youngest_job_gives_way_when_the_cache_is_full_and_then_goes_on_exactly():
    model = ToyModel(context_length=40, cache_tokens=40)
    driver = Driver(model)
    old, young = (driver.add(prompt=[token] * 5, max_tokens=30, sampling=GREEDY) for token in (1, 2))
    driver.step(30)
    assert (len(driver.outcomes[old]), len(driver.outcomes[young])) == (30, 16)
    assert driver.result(young) == alone(prompt=[2] * 5, max_tokens=30, sampling=GREEDY)


@pytest.mark.parametrize("reuses_prefixes", [True, False])
def test_a_request_that_runs_out_of_memory_fails_alone(reuses_prefixes):
    def explode(spans):
        if any(POISON in span.ids and span.start > 64 for span in spans):
            raise MemoryError("tried to allocate 9 GiB")

    driver = Driver(ToyModel(before_step=explode, reuses_prefixes=reuses_prefixes))
    neighbour = driver.add(prompt=[1, 2], max_tokens=20, sampling=GREEDY)
    culprit = driver.add(prompt=[POISON] * 200, max_tokens=20)
    error = driver.result(culprit)
    assert isinstance(error, EngineError)
    assert str(error) == "MemoryError: tried to allocate 9 GiB"
    assert driver.result(neighbour) == alone(prompt=[1, 2], max_tokens=20, sampling=GREEDY)


def test_requests_that_fit_only_one_at_a_time_all_finish():
    def explode(spans):
        if len(spans) > 1:
            raise MemoryError

    driver = Driver(ToyModel(before_step=explode))
    jobs = [driver.add(prompt=[token], max_tokens=5, sampling=GREEDY) for token in range(3)]
    for token, job in enumerate(jobs):
        assert driver.result(job) == alone(prompt=[token], max_tokens=5, sampling=GREEDY)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("fields", [{"max_tokens": 3}, {"max_tokens": 0, "top_logprobs": 0, "score_prompt_from": 1}])
def test_logits_that_are_not_numbers_fail_their_request_alone(fault, fields):
    class Damaged(ToyModel):
        def logits(self, tokens):
            logits = super().logits(tokens)
            logits[7] = fault if tokens[0] == POISON else 0
            return logits

    driver = Driver(Damaged())
    culprit, neighbour = (driver.add(prompt=[token, 1], **fields) for token in (POISON, 1))
    assert isinstance(driver.result(culprit), EngineError)
    assert driver.result(neighbour).finish == "length"
