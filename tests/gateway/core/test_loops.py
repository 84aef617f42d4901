"""A thought that only repeats itself is closed, and the model then answers."""

import pytest

from tests.backends.reference import tokenizer
from tests.gateway.core.lab import END, Engine, catalog_of, prepare, replica
from tokenway.backends import Score, Step
from tokenway.gateway.core.generating.loops import LEAST_TOKENS, ends_in_loop

RUN = " Wait, let me check that again."


class Looper(Engine):
    """It writes `start` and then RUN for ever, in steps of `size`. Once its thought is closed, it answers."""

    def __init__(self, start="<think>\nHm.", size=1):
        super().__init__(context_length=5000)
        self._script = tokenizer().encode_plain(start + RUN * 600)
        self._size = size

    async def generate(self, request):
        self.requests.append(request)
        said = tokenizer().spell(request.generated).decode()
        if forced := [token for token, bias in request.sampling.logit_bias.items() if bias > 0]:
            ids = forced
        elif "</think>" in said:
            ids = [*tokenizer().encode_plain("42"), END]
        else:
            ids = self._script[len(request.generated) :]
        ids = ids[: request.max_tokens]
        for start in range(0, len(ids), self._size):
            some = ids[start : start + self._size]
            scores = [] if request.top_logprobs is None else [Score(-token / 8) for token in some]
            yield Step(some, scores, "stop" if END in some else None)
        yield Step(finish="length")


async def ask(monkeypatch, engine, settings=None, **fields):
    async with catalog_of(monkeypatch, {"a": engine}, {"replicas": [replica("a")], **(settings or {})}) as catalog:
        prepared = await prepare(catalog, max_tokens=2000, **fields)
        return (await prepared.reply()).choices[0], prepared.work.interventions


@pytest.mark.parametrize("fields", [{}, {"logprobs": True}, {"thinking_token_budget": 1500}, {"min_tokens": 5}])
async def test_the_answer_is_kept_and_is_the_same_however_tokens_are_grouped(monkeypatch, fields):
    one, interventions = await ask(monkeypatch, Looper(), return_token_ids=True, **fields)
    other, _ = await ask(monkeypatch, Looper(size=13), return_token_ids=True, **fields)
    assert one == other
    assert (one.message.content, one.finish_reason) == ("42", "stop")
    assert interventions == ["looping_thought_ended"]
    assert LEAST_TOKENS < len(one.token_ids) < 2 * LEAST_TOKENS
    if one.logprobs:
        assert [entry.logprob for entry in one.logprobs.content] == [-token / 8 for token in one.token_ids[:-1]]


@pytest.mark.parametrize(
    ("start", "settings"), [("So:", {}), ("<think>", {"rollouts": True}), ("<think>", {"end_thought_loops": False})]
)
async def test_content_and_rollouts_are_left_alone_and_it_can_be_turned_off(monkeypatch, start, settings):
    choice, interventions = await ask(monkeypatch, Looper(start), settings)
    assert choice.finish_reason == "length"
    assert interventions == []


@pytest.mark.parametrize(
    ("ids", "loops"),
    [
        ([*range(999), *[7] * 512], True),
        ([*range(999), *[7] * 500], False),
        ([*range(1000)] * 8, True),
        ([5, *[*range(1000)] * 7], False),
        ([token for count in range(200) for token in (1, 2, 3, 100 + count)], False),
    ],
    ids=["one token", "too few tokens", "a long run", "too few repeats", "counting"],
)
def test_a_loop_is_one_run_repeated_exactly_many_times(ids, loops):
    assert ends_in_loop(ids) == loops
