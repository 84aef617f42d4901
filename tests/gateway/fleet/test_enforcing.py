"""An answer under a constraint goes on, valid, on an engine that knows nothing of it."""

import asyncio
import json
import re
from collections import Counter

import jsonschema
import pytest

from tests.backends.local.toys import END, ByteVocabulary, ToyModel, answer, fold
from tests.gateway.fleet import fakes
from tokenway.backends import Constraint, RequestError, Sampling, TokenRequest
from tokenway.backends.local.backend import LocalBackend
from tokenway.gateway.fleet import enforcing
from tokenway.gateway.fleet.enforcing import Enforcer

FIELDS = {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
CONSTRAINTS = [
    Constraint("json_schema", json.dumps(SCHEMA)),
    Constraint("regex", r"[a-z]{3}-\d{2,4}(é|世)"),
    Constraint("choice", '["seven", "several", "six"]'),
]


@pytest.fixture
async def engine():
    backend = LocalBackend(ToyModel, ByteVocabulary())
    await backend.connect()
    yield backend
    await backend.close()


async def enforced(engine, **fields):
    return fold([step async for step in Enforcer(ByteVocabulary()).generate(engine, TokenRequest(**fields))])


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda constraint: constraint.kind)
@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(seed=3, logit_bias={ord("s"): -3})])
async def test_from_any_token_it_ends_as_an_engine_with_a_grammar_would(engine, constraint, sampling):
    fields = {"prompt": [1], "sampling": sampling, "stop_ids": frozenset({END}), "top_logprobs": 2}
    whole = await answer(engine, max_tokens=90, constraint=constraint, **fields)
    assert whole.finish == "stop"
    for cut in range(1, len(whole.ids), 3):
        rest = await enforced(engine, max_tokens=90, constraint=constraint, generated=whole.ids[:cut], **fields)
        assert len(rest.scores) == len(rest.ids)
        assert rest.finish == "stop"
        if not sampling.temperature:
            assert (rest.ids, rest.scores) == (whole.ids[cut:], whole.scores[cut:])
        assert_fits(constraint, bytes([*whole.ids[:cut], *rest.ids]).decode())


def assert_fits(constraint, text):
    if constraint.kind == "json_schema":
        jsonschema.validate(json.loads(text), SCHEMA)
    elif constraint.kind == "regex":
        assert re.fullmatch(constraint.source, text)
    else:
        assert text in json.loads(constraint.source)


async def test_where_too_many_tokens_fit_to_list_them_the_misfits_are_barred(engine, monkeypatch):
    monkeypatch.setattr(enforcing, "_MOST_BIASED", 12)
    fields = {"prompt": [1], "generated": list(b"a"), "max_tokens": 40, "sampling": Sampling(temperature=0)}
    rest = await enforced(engine, constraint=Constraint("regex", "[a-z]{30}"), **fields)
    assert re.fullmatch("[a-z]{29}", bytes(rest.ids).decode())
    assert set(rest.ids) - set(b"abcdefghijkl")


async def test_each_token_is_as_likely_as_under_a_mask(engine):
    fields = {"prompt": [1], "generated": list(b"a"), "max_tokens": 1, "constraint": Constraint("regex", "a[ -~]+")}
    enforcer, masked, checked = Enforcer(ByteVocabulary()), Counter(), Counter()
    for _ in range(400):
        masked.update((await answer(engine, **fields)).ids)
        checked.update(
            [token async for step in enforcer.generate(engine, TokenRequest(**fields)) for token in step.ids]
        )
    assert all(abs(checked[token] - count) < 5 * (2 * count) ** 0.5 for token, count in masked.most_common(5))


async def test_it_stops_at_max_tokens(engine):
    rest = await enforced(
        engine, prompt=[1], generated=list(b"a"), max_tokens=5, constraint=Constraint("regex", "a{9}")
    )
    assert (bytes(rest.ids), rest.finish) == (b"aaaaa", "length")


async def test_an_answer_that_does_not_fit_so_far_is_refused(engine):
    with pytest.raises(RequestError, match="does not fit"):
        await enforced(engine, prompt=[1], generated=list(b"[["), max_tokens=5, constraint=CONSTRAINTS[0])


async def test_a_stream_goes_on_where_no_constraint_is_taken(lab, engine, monkeypatch):
    lab.vocabulary = ByteVocabulary()
    for name in "ab":
        lab[name].can(constraints=frozenset({"regex"} if name == "a" else ()))
    asked = fakes.request([1], 30, constraint=CONSTRAINTS[1], sampling=Sampling(temperature=0))
    whole = fold([step async for step in engine.generate(asked)])

    async def generate(backend, request):
        assert backend.engine is lab["a"] or not request.constraint
        if backend.engine is lab["a"]:
            yield fakes.Step(whole.ids[:2])
            lab["a"].alive = False
            await lab["a"].respond()
        async for step in engine.generate(request):
            yield step

    monkeypatch.setattr(fakes.FakeBackend, "generate", generate)
    pool = await lab.pool(fakes.in_order("a", "b"))
    assert await fakes.answer(pool, asked) == whole.ids
    await asyncio.sleep(0.01)  # for the streams that were left to close
