import asyncio
import json
import re
import threading
from importlib.metadata import version

import pytest

from tests.backends.local.toys import END, ByteVocabulary, ToyModel, answer
from tokenway.backends import Constraint, RequestError, Sampling, matchers
from tokenway.backends.local.backend import LocalBackend

SCHEMA = {
    "type": "object",
    "properties": {"flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}},
    "required": ["flags"],
    "additionalProperties": False,
}
FLAGS = Constraint("json_schema", json.dumps(SCHEMA))


@pytest.fixture
async def backend():
    backend = LocalBackend(ToyModel, ByteVocabulary())
    await backend.connect()
    yield backend
    await backend.close()


@pytest.mark.skipif(version("llguidance").startswith("1.7."), reason="it does not bound white space")
@pytest.mark.parametrize("blanks", [" ", "\n", "\t", "\r", " \n\t\r"])
async def test_a_model_that_loves_whitespace_still_finishes_its_json(backend, blanks):
    sampling = Sampling(seed=1, logit_bias=dict.fromkeys(blanks.encode(), 100))
    step = await answer(backend, prompt=[1], max_tokens=400, constraint=FLAGS, sampling=sampling)
    assert step.finish == "stop"
    assert len(json.loads(bytes(step.ids))["flags"]) == 2


@pytest.mark.parametrize("choice", ['say "hi"\\', "a.*|b", "two\nlines", "你好😀", "\x7f\x00", "<end>", ""])
async def test_a_choice_is_taken_letter_for_letter(backend, choice):
    step = await answer(backend, prompt=[1], max_tokens=40, constraint=Constraint("choice", json.dumps([choice])))
    assert (bytes(step.ids).decode(), step.finish) == (choice, "stop")


async def test_a_stop_id_must_wait_until_the_answer_is_whole(backend):
    eager = {"stop_ids": frozenset({END}), "sampling": Sampling(logit_bias={END: 100})}
    step = await answer(backend, prompt=[1], max_tokens=40, constraint=Constraint("regex", "[0-9]{3,}"), **eager)
    assert re.fullmatch(b"[0-9]{3}", bytes(step.ids[:-1]))
    assert (step.ids[-1], step.finish) == (END, "stop")


async def test_a_constraint_resumes_from_any_point_after_its_start(backend):
    thought = list(b"hmm")
    fields = {"prompt": [1], "max_tokens": 400, "sampling": Sampling(seed=3)}
    fields["constraint"] = Constraint("json_schema", FLAGS.source, start=len(thought))
    whole = await answer(backend, generated=thought, **fields)
    for cut in (1, 7, len(whole.ids) - 1, len(whole.ids)):
        rest = await answer(backend, generated=thought + whole.ids[:cut], **fields)
        assert (rest.ids, rest.finish) == (whole.ids[cut:], "stop")


@pytest.mark.parametrize(
    ("constraint", "generated", "cause"),
    [
        (Constraint("json_schema", '{"type": "array", "uniqueItems": true}'), b"", "uniqueItems"),
        (Constraint("json_schema", '{"uniqueItems": true, "x-guidance": {"lenient": true}}'), b"", "uniqueItems"),
        (Constraint("json_schema", "{"), b"", ""),
        (Constraint("regex", "(a"), b"", "unclosed"),
        (Constraint("choice", "[]"), b"", "nothing"),
        (Constraint("choice", "[1]"), b"", "str"),
        (Constraint("regex", "a+"), b"ab", ""),
    ],
)
async def test_a_bad_constraint_is_the_requests_fault(backend, constraint, generated, cause):
    with pytest.raises(RequestError, match=f"^the constraint cannot be enforced: .*{cause}"):
        await answer(backend, prompt=[1], generated=list(generated), max_tokens=5, constraint=constraint)


async def test_compiling_stalls_no_other_stream(backend, monkeypatch):
    began, go_on, source = threading.Event(), threading.Event(), matchers.grammar_source

    def slowly(constraint):
        began.set()
        assert go_on.wait(60)
        return source(constraint)

    monkeypatch.setattr(matchers, "grammar_source", slowly)
    constrained = asyncio.create_task(answer(backend, prompt=[1], max_tokens=400, constraint=FLAGS))
    await asyncio.to_thread(began.wait, 60)
    await answer(backend, prompt=[2], max_tokens=5)
    go_on.set()
    assert (await constrained).finish == "stop"


@pytest.mark.parametrize("begun", ['\n\n{\n\n"flags"  :\r\n[\n\n', '{"flags": [true' + " " * 30, '{\t\t"fl', " \n"])
async def test_json_that_another_grammar_spaced_is_taken_up(backend, begun):
    step = await answer(backend, prompt=[1], generated=list(begun.encode()), max_tokens=200, constraint=FLAGS)
    assert (len(json.loads(begun.encode() + bytes(step.ids))["flags"]), step.finish) == (2, "stop")


@pytest.mark.parametrize(
    ("schema", "begun", "rest"),
    [({"type": "integer"}, b"12\n\n", b""), ({"const": ['a  \\"  世']}, b'[\n\n"a  \\\\\\"  \xe4', b'\xb8\x96"]')],
)
async def test_white_space_keeps_its_meaning_in_json_that_is_taken_up(backend, schema, begun, rest):
    fields = {"constraint": Constraint("json_schema", json.dumps(schema)), "sampling": Sampling(logit_bias={93: 100})}
    step = await answer(backend, prompt=[1], generated=list(begun), max_tokens=20, **fields)
    assert (bytes(step.ids), step.finish) == (rest, "stop")


@pytest.mark.parametrize(
    "constraint", [Constraint("regex", "(a{1000}){1000}"), Constraint("json_schema", '{"pattern": "^a{999999}$"}')]
)
async def test_a_hopeless_pattern_is_refused_without_being_compiled(backend, monkeypatch, constraint):
    monkeypatch.setattr(matchers, "LLMatcher", None)
    with pytest.raises(RequestError, match="no text shorter than 32,768"):
        await answer(backend, prompt=[1], max_tokens=5, constraint=constraint)
