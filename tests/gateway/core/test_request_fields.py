"""Fields that change the prompt, the constraint or the end of an answer."""

import json

import pytest

from tests.backends.reference import tokenizer
from tests.gateway.core.lab import END, Engine, catalog_of, prepare, replica
from tests.support.published_templates import stand_in_model
from tokenway.backends import RequestError, Step
from tokenway.gateway import operations
from tokenway.gateway.core import Context
from tokenway.gateway.dialects.completions import CompletionBody
from tokenway.gateway.errors import BadAnswerError, ContextLengthError, InvalidRequestError
from tokenway.gateway.events import Call, Content

ONE = {"replicas": [replica("a")]}


async def ask(monkeypatch, engine, model=None, **fields):
    """The first choice, and the kinds of adjustment."""
    async with catalog_of(monkeypatch, {"a": engine}, ONE | (model or {})) as catalog:
        prepared = await prepare(catalog, **fields)
        return (await prepared.reply()).choices[0], [each.kind for each in prepared.work.adjustments.made]


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


@pytest.mark.parametrize(
    ("member", "fits", "breaks", "keyword"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".ab", "pattern"),
        ({"type": "integer", "not": {"const": 3}}, 4, 3, "not"),
    ],
)
async def test_what_no_grammar_holds_is_checked_on_the_answer(monkeypatch, member, fits, breaks, keyword):
    choice, kinds = await ask(monkeypatch, Engine("", json.dumps({"it": fits})), guided_json=record(it=member))
    assert (json.loads(choice.message.content), kinds) == ({"it": fits}, ["schema"])
    with pytest.raises(BadAnswerError, match=f"it breaks `{keyword}`"):
        await ask(monkeypatch, Engine("", json.dumps({"it": breaks})), guided_json=record(it=member))


async def test_a_misfit_call_names_its_tool_and_property(monkeypatch):
    tools = [{"type": "function", "function": {"name": "tag", "parameters": record(tags={"uniqueItems": True})}}]

    class Repeater(Engine):
        async def generate(self, request):
            yield Step([*tokenizer().encode_plain('{"tags": [1, 1]}'), END], finish="stop")

    with pytest.raises(BadAnswerError, match=r"'tag' .* tags breaks `uniqueItems`"):
        await ask(monkeypatch, Repeater(), tools=tools, tool_choice="required", parallel_tool_calls=False)


async def test_a_keyword_that_an_engine_cannot_enforce_is_taken_out_of_its_grammar(monkeypatch):
    class Picky(Engine):
        def unenforced_keywords(self, schema):
            return {"multipleOf"}

        def generate(self, request):
            if "multipleOf" in request.constraint.source:
                raise RequestError("'multipleOf' cannot be held", code="unsupported_constraint")
            return super().generate(request)

    schema = {"type": "integer", "multipleOf": 5, "maximum": 20}
    choice, kinds = await ask(monkeypatch, engine := Picky("", "15"), guided_json=schema)
    assert (choice.message.content, kinds) == ("15", ["schema"])
    assert json.loads(engine.requests[0].constraint.source) == {"type": "integer", "maximum": 20}


async def test_a_stop_string_does_not_cut_a_constrained_answer(monkeypatch):
    choice, _ = await ask(monkeypatch, Engine("", '{"a": "b"}'), guided_json={"type": "object"}, stop=":")
    assert (choice.message.content, choice.finish_reason) == ('{"a": "b"}', "stop")


async def test_min_tokens_bars_the_end_and_stop_strings_until_it_is_reached(monkeypatch):
    choice, _ = await ask(monkeypatch, engine := Engine("a, b c, d"), min_tokens=3, stop=",")
    assert choice.message.content == "a, b c"
    assert [(len(it.generated), it.sampling.logit_bias.get(END)) for it in engine.requests] == [(0, -100), (3, None)]


async def test_a_prompt_is_cut_to_its_end_on_request(monkeypatch):
    await ask(monkeypatch, whole := Engine("a"))
    await ask(monkeypatch, cut := Engine("a"), truncate_prompt_tokens=5)
    await ask(monkeypatch, fitted := Engine("a", context_length=20), truncate_prompt_tokens=-1, max_tokens=8)
    assert [it.requests[0].prompt for it in (cut, fitted)] == [whole.requests[0].prompt[-n:] for n in (5, 12)]


async def test_a_prompt_is_not_cut_to_nothing_for_an_answer_that_cannot_fit(monkeypatch):
    with pytest.raises(ContextLengthError, match="max_tokens"):
        await ask(monkeypatch, Engine("a", context_length=4096), truncate_prompt_tokens=-1, max_tokens=8000)


async def test_a_cap_above_the_room_becomes_the_room_unless_little_is_left(monkeypatch):
    _, kinds = await ask(monkeypatch, engine := Engine("a", context_length=4096), max_tokens=32_000)
    assert (len(engine.requests[0].prompt) + engine.requests[0].max_tokens, kinds) == (4096, ["max_tokens"])
    with pytest.raises(ContextLengthError):
        await ask(monkeypatch, Engine("a", context_length=1000), max_tokens=32_000)


async def test_the_models_own_sampling_defaults_apply_only_when_asked_for(monkeypatch, tmp_path):
    folder = stand_in_model(tmp_path, "{{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    for model, expected in ({}, (1, 0)), ({"defaults": "model"}, (0.6, 20)):
        await ask(monkeypatch, engine := Engine(""), {"source": str(folder), **model}, max_tokens=1)
        assert (engine.requests[0].sampling.temperature, engine.requests[0].sampling.top_k) == expected


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<|fim_prefix|>a</s><|fim_suffix|>z<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]z[PREFIX]a</s>"),
        ([], None),
    ],
)
async def test_a_suffix_is_laid_out_as_the_vocabulary_was_trained(monkeypatch, tmp_path, markers, expected):
    source, body = str(stand_in_model(tmp_path, "", markers)), CompletionBody(prompt="a</s>", suffix="z")
    async with catalog_of(monkeypatch, {"a": Engine()}, ONE | {"source": source}) as catalog:
        model = catalog.find("m")
        if expected is None:
            with pytest.raises(InvalidRequestError, match=r"suffix: .* no fill-in-the-middle"):
                await operations.generate(body, Context(model))
            return
        ids = (await operations.generate(body, Context(model))).work.prompts[0].ids
    assert model.tokenizer.spell(ids).decode() == expected
    assert model.tokenizer.id_of("</s>") not in ids


async def test_a_call_that_is_held_back_sends_signs_of_life(monkeypatch):
    monkeypatch.setattr("tokenway.gateway.core.generating.answer.SIGN_OF_LIFE_SECONDS", 0)
    engine = Engine('<tool_call>{"name": "f", "arguments": {"text": "one two three four five"}}</tool_call>')
    async with catalog_of(monkeypatch, {"a": engine}, ONE) as catalog:
        prepared = await prepare(catalog, tools=[{"type": "function", "function": {"name": "f"}}])
        events = [event async for event in prepared.work.events()]
    assert events[: [*map(type, events)].index(Call)].count(Content()) >= 5
