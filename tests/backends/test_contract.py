"""One suite that every adapter passes against its real engine."""

import asyncio
import json
import re
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass

import httpx
import jsonschema
import pytest
import pytest_asyncio
from msgspec.structs import replace

from tests.backends.answers import GREEDY, ask
from tests.backends.reference import OtherVocabulary, logits_before, tokenizer
from tests.support.engines import MODEL, free_port, gguf_file, model_folder
from tokenway.backends.interface import (
    Backend,
    Capabilities,
    Constraint,
    EngineError,
    EngineSpec,
    RequestError,
    Sampling,
    SetupError,
    TokenRequest,
)
from tokenway.backends.registry import create_backend

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

# llama.cpp keeps its cache in float16.
TOLERANCE = {"transformers": 1e-3, "vllm": 1e-3, "llama-cpp": 0.05, "llama-server": 0.05}
URL_FIXTURES = {"vllm": "vllm_url", "llama-server": "llama_server_url"}
END_OF_TURN = 2
PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "tag": {"type": "string", "pattern": r"^\d{2}$"}},
    "required": ["kind", "tag"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "json_schema": (json.dumps(PET), lambda text: jsonschema.Draft202012Validator(PET).is_valid(json.loads(text))),
    "regex": ("[a-c]{2}-[0-9]", lambda text: re.fullmatch("[a-c]{2}-[0-9]", text)),
    "choice": (json.dumps(['猫 "x"', "狗\\"]), lambda text: text in ('猫 "x"', "狗\\")),
}


@dataclass
class Engine:
    name: str
    spec: EngineSpec
    backend: Backend
    can: Capabilities


@pytest.fixture(scope="module", params=TOLERANCE)
def named_spec(request):
    name = request.param
    spec = EngineSpec(model=MODEL, vocabulary=tokenizer())
    if name in URL_FIXTURES:
        return name, replace(spec, url=request.getfixturevalue(URL_FIXTURES[name]))
    options = {"threads": 1, "context_length": 2048, "max_concurrency": 4}
    if name == "llama-cpp":
        return name, replace(spec, model=str(gguf_file()), options=options)
    return name, replace(spec, model=str(model_folder()), options=options | {"device": "cpu", "dtype": "float32"})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(named_spec):
    backend = create_backend(*named_spec)
    yield Engine(*named_spec, backend, await backend.connect())
    await backend.close()


def encode(text):
    return tokenizer().encode(text)


def chat(text):
    return encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


def spell(ids):
    return tokenizer().spell(token for token in ids if token != END_OF_TURN).decode()


def assert_greedy(prompt, ids):
    assert ids == logits_before(prompt, ids).argmax(-1).tolist()


def assert_raw(engine, prompt, ids, scores):
    close = TOLERANCE[engine.name]
    for token, score, row in zip(ids, scores, logits_before(prompt, ids).log_softmax(-1), strict=True):
        assert score.logprob == pytest.approx(row[token].item(), abs=close)
        values = [logprob for _, logprob in score.top]
        assert values == sorted(values, reverse=True)
        assert values == pytest.approx(row.topk(len(values)).values.tolist(), abs=close)
        assert values == pytest.approx([row[other].item() for other, _ in score.top], abs=close)


@pytest.mark.parametrize("alternatives", [0, 1, 20])
async def test_greedy_ids_and_logprobs_are_the_models_own(engine, alternatives):
    prompt = chat("Name three colours.")
    answer = await ask(engine.backend, prompt, 6, top_logprobs=alternatives)
    assert (len(answer.ids), answer.finish) == (6, "length")
    assert_greedy(prompt, answer.ids)
    assert_raw(engine, prompt, answer.ids, answer.scores)


async def test_requests_that_run_together_do_not_mix(engine):
    prompts = [encode(text) for text in ("One, two,", "The capital of France", "def add(a, b):", "A B C D E F G")]
    answers = await asyncio.gather(*(ask(engine.backend, prompt, 5, top_logprobs=2) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(prompt, answer.ids)
        assert_raw(engine, prompt, answer.ids, answer.scores)


async def test_logprobs_are_raw_under_every_sampling_setting(engine):
    prompt = encode("Once upon a time")
    sampling = Sampling(
        temperature=0.5, top_p=0.9, top_k=30, min_p=0.01, seed=1, logit_bias={28: -5.0}, repetition_penalty=1.3
    )
    answer = await ask(engine.backend, prompt, 6, replace(sampling, presence_penalty=1.0), top_logprobs=3)
    assert_raw(engine, prompt, answer.ids, answer.scores)


@pytest.mark.parametrize("piece", [" zebra", "世"])
async def test_a_forced_token_outside_the_top_keeps_its_logprob(engine, piece):
    prompt, token = encode("The capital of France is"), encode(piece)[0]
    answer = await ask(engine.backend, prompt, 2, replace(GREEDY, logit_bias={token: 100}), top_logprobs=2)
    assert answer.ids == [token, token]
    assert token not in dict(answer.scores[0].top)
    assert_raw(engine, prompt, answer.ids, answer.scores)


async def test_no_default_of_the_engine_narrows_sampling(engine):
    prompt = encode("A random word:")
    answer = await ask(engine.backend, prompt, 8, Sampling(temperature=2, seed=7), top_logprobs=1)
    rows = logits_before(prompt, answer.ids)
    assert max((row > row[token]).sum() for token, row in zip(answer.ids, rows, strict=True)) > 500
    assert_raw(engine, prompt, answer.ids, answer.scores)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
async def test_a_filter_can_leave_only_the_best_token(engine, narrowing):
    prompt = encode("Once upon a time")
    assert_greedy(prompt, (await ask(engine.backend, prompt, 4, Sampling(temperature=2, **narrowing))).ids)


@pytest.mark.parametrize("alternatives", [None, 2])
@pytest.mark.parametrize("text", ["你好世界，你好世界，你好世界，你", "🦙🌍🦙🌍🦙🌍"])
async def test_characters_split_over_tokens_arrive_whole(engine, text, alternatives):
    prompt = encode(text)
    answer = await ask(engine.backend, prompt, 7, top_logprobs=alternatives)
    assert len(answer.ids) == 7
    assert sum("\ufffd" in tokenizer().token_bytes(token).decode(errors="replace") for token in answer.ids) >= 4
    assert_greedy(prompt, answer.ids)
    if alternatives:
        assert_raw(engine, prompt, answer.ids, answer.scores)


@pytest.mark.parametrize("cut", [1, 2])
async def test_an_answer_resumes_inside_a_character(engine, cut):
    prompt, llama = encode("🦙🦙🦙🦙"), encode("🦙")
    answer = await ask(engine.backend, prompt, 4, generated=llama[:cut], top_logprobs=1)
    assert len(answer.ids) == 4
    assert_greedy(prompt + llama[:cut], answer.ids)
    assert_raw(engine, prompt + llama[:cut], answer.ids, answer.scores)


@pytest.mark.parametrize(("start", "max_tokens"), [(1, 0), (4, 2), (-1, 0)])
async def test_a_prompt_is_scored_or_refused(engine, start, max_tokens):
    prompt = encode("The quick brown 狐 jumps")
    start %= len(prompt)
    asking = ask(engine.backend, prompt, max_tokens, top_logprobs=2, score_prompt_from=start)
    assert engine.can.prompt_logprobs == (engine.name != "llama-server")
    if not engine.can.prompt_logprobs:
        with pytest.raises(RequestError, match="prompt"):
            await asking
        return
    answer = await asking
    assert (len(answer.ids), answer.finish) == (max_tokens, "length")
    assert_raw(engine, prompt[:start], prompt[start:] + answer.ids, [*answer.prompt_scores, *answer.scores])


async def test_no_tokens_are_made_when_none_are_wanted(engine):
    answer = await ask(engine.backend, encode("Hello"), 0)
    assert (answer.ids, answer.finish) == ([], "length")


async def test_a_stop_id_ends_the_answer_and_is_sent(engine):
    prompt = encode("1, 2, 3,")
    free = (await ask(engine.backend, prompt, 5)).ids
    for max_tokens in (2, 5):
        answer = await ask(engine.backend, prompt, max_tokens, stop_ids=frozenset({free[1]}), top_logprobs=0)
        assert (answer.ids, answer.finish) == (free[:2], "stop")


async def test_the_engines_own_end_token_stops_only_when_asked(engine):
    prompt = chat("Say hi.") + encode("Hi! How can I help you today?")
    stopped = await ask(engine.backend, prompt, 4, stop_ids=frozenset({END_OF_TURN}))
    assert (stopped.ids, stopped.finish) == ([END_OF_TURN], "stop")
    going = await ask(engine.backend, prompt, 4, top_logprobs=1)
    assert (len(going.ids), going.finish) == (4, "length")
    assert_greedy(prompt, going.ids)
    assert_raw(engine, prompt, going.ids, going.scores)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
async def test_penalties_count_what_the_interface_says(engine, penalty):
    # The repeats lie further back than the 64 tokens that llama-server looks at by default.
    far_back = encode("a b c" + " 1" * 40 + "\n")
    prompt = encode("Once upon a time") + far_back + encode("Once upon") if "rep" in penalty else encode("no no no no")
    ids = (await ask(engine.backend, prompt, 6, replace(GREEDY, **{penalty: 1.9}))).ids
    rows = logits_before(prompt, ids)
    assert ids != rows.argmax(-1).tolist()
    counts_prompt = penalty == "repetition_penalty" or (penalty, engine.name) == ("presence_penalty", "llama-server")
    for position, row in enumerate(rows):
        for token, count in Counter(prompt * counts_prompt + ids[:position]).items():
            if penalty == "repetition_penalty":
                row[token] *= 1 / 1.9 if row[token] > 0 else 1.9
            else:
                row[token] -= 1.9 * (count if penalty == "frequency_penalty" else 1)
    assert ids == rows.argmax(-1).tolist()


async def test_a_seed_repeats_and_all_of_its_bits_count(engine):
    seeds = [2**63 - 1, 2**63 - 1, 2**63 - 2, 2**32 - 1, 2**32 - 1]
    prompt = encode("A random word:")
    a, again, b, c, c_again = [(await ask(engine.backend, prompt, 4, Sampling(seed=seed))).ids for seed in seeds]
    assert a == again != b
    assert c == c_again


async def test_sampling_resumes_exactly_where_that_is_declared(engine):
    prompt, sampling = encode("A story:"), Sampling(seed=3, frequency_penalty=1.0)
    if not engine.can.resumes_sampling:
        sampling = GREEDY
    whole = (await ask(engine.backend, prompt, 6, sampling)).ids
    assert (await ask(engine.backend, prompt, 3, sampling, generated=whole[:3])).ids == whole[3:]


@pytest.mark.parametrize("kind", CONSTRAINTS)
async def test_a_constraint_holds_with_raw_logprobs_or_is_refused(engine, kind):
    source, accepts = CONSTRAINTS[kind]
    prompt, thought = chat("Describe a pet."), encode("Well: ")
    constraint = Constraint(kind, source, start=len(thought))
    asking = ask(
        engine.backend,
        prompt,
        60,
        generated=thought,
        constraint=constraint,
        stop_ids=tokenizer().end_ids,
        top_logprobs=2,
    )
    assert (kind in engine.can.constraints) == ((kind, engine.name) != ("regex", "llama-server"))
    if kind not in engine.can.constraints:
        with pytest.raises(RequestError, match="cannot enforce"):
            await asking
        return
    answer = await asking
    assert answer.finish == "stop"
    assert accepts(spell(answer.ids))
    assert_raw(engine, prompt + thought, answer.ids, answer.scores)


async def test_a_constraint_ends_without_stop_ids(engine):
    answer = await ask(engine.backend, chat("Yes or no?"), 20, constraint=Constraint("choice", '["yes"]'))
    assert (tokenizer().spell(answer.ids), answer.finish) == (b"yes", "stop")


async def test_json_cannot_be_padded_for_ever(engine):
    padding = replace(GREEDY, logit_bias={encode(" " * 8)[0]: 100, encode(" ")[0]: 90})
    constraint = Constraint("json_schema", '{"type": "array", "maxItems": 1, "items": {"const": 1}}')
    answer = await ask(
        engine.backend, chat("A list."), 80, padding, constraint=constraint, stop_ids=tokenizer().end_ids
    )
    assert answer.finish == "stop"
    assert json.loads(spell(answer.ids)) in ([], [1])


async def test_a_repeated_prompt_is_cached(engine):
    prompt = encode("Remember this line. " * 34)  # vLLM on a CPU caches in blocks of 128
    await ask(engine.backend, prompt, 1)
    assert 128 <= (await ask(engine.backend, prompt, 2)).cached_tokens <= len(prompt)


async def test_a_prompt_beyond_the_context_is_the_requests_fault(engine):
    with pytest.raises(RequestError) as refusal:
        await ask(engine.backend, [100] * (engine.can.context_length + 1), 1)
    assert refusal.value.code == "context_length_exceeded"
    await engine.backend.probe()


async def is_busy(engine):
    async with httpx.AsyncClient(base_url=engine.spec.url, timeout=60) as http:
        if engine.name == "llama-server":
            return any(slot["is_processing"] for slot in (await http.get("/slots")).json())
        return not re.search(r"^vllm:num_requests_running\S* 0\.0$", (await http.get("/metrics")).text, re.M)


@pytest.mark.parametrize("how", ["closed", "cancelled"])
async def test_an_abandoned_answer_frees_the_engine(engine, how):
    # Left to run, these would fill the engine for minutes.
    endless = TokenRequest(prompt=encode("1, 2,"), max_tokens=engine.can.context_length - 10, sampling=GREEDY)

    async def read(started):
        async with aclosing(engine.backend.generate(endless)) as steps:
            async for _ in steps:
                started.set()
                if how == "closed":
                    return

    events = [asyncio.Event() for _ in range(4)]
    readers = [asyncio.create_task(read(started)) for started in events]
    async with asyncio.timeout(45):
        for started in events:
            await started.wait()
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
        assert (await ask(engine.backend, encode("Hello"), 1)).ids
        while engine.spec.url and await is_busy(engine):
            await asyncio.sleep(0.1)


async def test_another_vocabulary_is_refused_on_connecting(engine):
    # A folder of weights has no spelling apart from its tokenizer, so there only the size can be wrong.
    vocabulary = OtherVocabulary()
    if engine.name == "transformers":
        vocabulary.size *= 2
    backend = create_backend(engine.name, replace(engine.spec, vocabulary=vocabulary))
    with pytest.raises(SetupError, match=r"vocabulary|tokenizer"):
        await backend.connect()
    await backend.close()


async def test_an_engine_that_is_down_is_the_replicas_fault(engine):
    if engine.spec.url:
        backend = create_backend(engine.name, replace(engine.spec, url=f"http://127.0.0.1:{free_port()}"))
        for call in (backend.connect, backend.probe):
            with pytest.raises(EngineError, match="cannot connect") as failure:
                await call()
            assert not isinstance(failure.value, SetupError)
    else:
        backend = create_backend(engine.name, engine.spec)
        await backend.connect()
        await backend.close()
        with pytest.raises(EngineError):
            await ask(backend, encode("Hello"), 1)
