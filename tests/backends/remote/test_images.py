"""Images on the real servers. The vLLM is one that the adapter starts by itself."""

import asyncio
import io
import json
from contextlib import suppress
from functools import cache

import httpx
import PIL.Image
import pytest
import pytest_asyncio
from msgspec.structs import replace

from tests.backends.reference import tokenizer
from tests.support.engines import VLLM_ENVIRONMENT, llama_server, vllm_python
from tests.support.vision import QUESTION, VISION_MODEL, circle, image_at, vision_folder
from tests.support.vision_gguf import vision_gguf
from tokenway.backends import Constraint, EngineError, EngineSpec, RequestError
from tokenway.backends.contract import GREEDY, ask
from tokenway.backends.registry import create_backend
from tokenway.backends.remote.vllm.wire import GENERATE

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
engine_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

CONTEXT_LENGTH = 256
RED, BLUE = circle("red"), circle("blue", "JPEG")
COLOURS = Constraint("choice", json.dumps([" Green", " Red", " Blue"]))


def words():
    return tokenizer(VISION_MODEL)


def shown(*pictures, question=QUESTION, answer=""):
    """The prompt and the images of a user's turn. Control tokens in the question are typed ones."""
    opening = words().encode("<|im_start|>User:")
    prompt = opening + words().encode("<image>" * len(pictures)) + words().encode_plain(question)
    prompt += words().encode(f"<end_of_utterance>\nAssistant:{answer}")
    return prompt, [image_at(len(opening) + i, picture) for i, picture in enumerate(pictures)]


async def look(backend, pictures, max_tokens, sampling=GREEDY, question=QUESTION, answer="", **fields):
    prompt, images = shown(*pictures, question=question, answer=answer)
    return await ask(backend, prompt, max_tokens, sampling, images=images, **fields)


async def refusal(*args, **fields):
    with pytest.raises(RequestError) as caught:
        await look(*args, **fields)
    return caught.value.param, caught.value.code


@cache
def plain_generate(*pictures):
    """The expanded prompt's length, five greedy ids, and the logprobs before each."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(vision_folder(), dtype="float32")
    inputs = AutoProcessor.from_pretrained(vision_folder())(
        text=words().spell(shown(*pictures)[0]).decode(),
        images=[PIL.Image.open(io.BytesIO(picture)) for picture in pictures],
        return_tensors="pt",
    )
    made = model.generate(**inputs, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True)
    length = inputs.input_ids.shape[1]
    return length, made.sequences[0, length:].tolist(), torch.cat(made.logits).log_softmax(-1)


def assert_raw(ids, scores, rows):
    assert ids
    for token, score, row in zip(ids, scores, rows[: len(ids)], strict=True):
        assert score.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [value for _, value in score.top] == pytest.approx(row.topk(len(score.top)).values.tolist(), abs=1e-3)
        assert [value for _, value in score.top] == pytest.approx([row[i].item() for i, _ in score.top], abs=1e-3)


@engine_fixture
async def vllm():
    flags = "--enforce-eager --skip-mm-profiling --limit-mm-per-prompt.image=2 --max-logprobs=5"
    options = {"python": str(vllm_python()), "dtype": "float32", "context_length": CONTEXT_LENGTH, "args": flags}
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in VLLM_ENVIRONMENT.items():
            patch.setenv(variable, value)
        backend = create_backend("vllm", EngineSpec(model=str(vision_folder()), vocabulary=words(), options=options))
    try:
        with suppress(EngineError):  # vLLM compiles its sampler during the first check, which may outlast it
            await backend.connect()
        assert (await backend.connect()).max_images == 2
        yield backend
    finally:
        await backend.close()


@engine_fixture
async def llama():
    model, projector = vision_gguf()
    # The template writes a BOS, and with this the server adds one too, as it does for Gemma.
    flags = "--mmproj", str(projector), "--override-kv", "tokenizer.ggml.add_bos_token=bool:true", "--flash-attn", "off"
    with llama_server(*flags, gguf=model, slots=1, context_length=CONTEXT_LENGTH) as server:
        backend = create_backend("llama-server", EngineSpec(model=VISION_MODEL, vocabulary=words(), url=server.url))
        assert (await backend.connect()).max_images > 1
        yield backend
        await backend.close()


@pytest.fixture(params=["vllm", "llama"])
def either(request):
    return request.getfixturevalue(request.param)


async def test_vllm_gives_what_a_plain_generate_does_beside_other_requests(vllm):
    cases = [(RED,), (BLUE, RED)]
    *answers, _ = await asyncio.gather(
        *(look(vllm, pictures, 5, top_logprobs=3) for pictures in cases), ask(vllm, words().encode("One, two,"), 12)
    )
    for pictures, answer in zip(cases, answers, strict=True):
        length, ids, rows = plain_generate(*pictures)
        assert (answer.prompt_tokens, answer.ids[: len(ids)]) == (length, ids)
        assert_raw(ids, answer.scores[: len(ids)], rows)


async def test_vllm_resumes_an_answer(vllm):
    length, ids, rows = plain_generate(RED)
    answer = await look(vllm, [RED], 2, generated=ids[:2], top_logprobs=1)
    assert (answer.prompt_tokens, answer.ids) == (length, ids[2:4])
    assert_raw(answer.ids, answer.scores, rows[2:])


@pytest.mark.parametrize("scored", [1, 3])
async def test_vllm_scores_what_follows_an_image(vllm, scored):
    (length, ids, rows), (prompt, images) = plain_generate(RED), shown(RED)
    answer = await ask(vllm, prompt + ids[:scored], 0, images=images, top_logprobs=2, score_prompt_from=len(prompt))
    assert answer.prompt_tokens == length + scored
    assert_raw(ids[:scored], answer.prompt_scores, rows)


async def test_vllm_gives_raw_logprobs_under_a_grammar(vllm):
    _, ids, rows = plain_generate(RED)
    answer = await look(vllm, [RED], 1, generated=ids[:1], constraint=replace(COLOURS, start=1), top_logprobs=2)
    assert answer.ids != ids[1:2]
    assert_raw(answer.ids, answer.scores, rows[1:])


async def test_vllm_gives_as_many_alternatives_as_it_declares_beside_an_unlikely_token(vllm):
    most = (await vllm.connect()).max_top_logprobs
    answer = await look(vllm, [RED], 1, replace(GREEDY, logit_bias={9000: 100}), top_logprobs=most)
    assert answer.ids == [9000]
    assert_raw(answer.ids, answer.scores, plain_generate(RED)[2])


async def test_vllm_serves_an_image_whose_last_request_it_refused(vllm):
    green, filler = circle("green"), " a" * (CONTEXT_LENGTH - 40)
    assert await refusal(vllm, [green], 1, question=filler) == (None, "context_length_exceeded")
    assert words().spell((await look(vllm, [green], 3, constraint=COLOURS)).ids) == b" Green"


async def test_vllm_refuses_an_image_too_many_or_out_of_place(vllm):
    assert await refusal(vllm, [RED] * 3, 1) == ("images", "unsupported_setting")
    with pytest.raises(RequestError, match=r"^images: "):
        await ask(vllm, [100, 101], 1, images=[image_at(0, RED)])


async def test_the_token_route_of_our_own_vllm_needs_the_key(vllm):
    async with httpx.AsyncClient(base_url=vllm.spec.url) as http:
        assert (await http.post(GENERATE, json={"token_ids": [5], "sampling_params": {}})).status_code == 401


async def test_llama_server_names_the_colour(llama):
    answer = await look(llama, [RED], 6, stop_ids=words().end_ids)
    assert b" red" in words().spell(answer.ids).lower()


async def test_llama_server_resumes_and_keeps_logprobs_raw_under_a_schema(llama):
    whole = await look(llama, [RED], 3, top_logprobs=1)
    rest = await look(llama, [RED], 2, generated=whole.ids[:1])
    assert (rest.ids, rest.prompt_tokens) == (whole.ids[1:], whole.prompt_tokens)
    assert len(shown(RED)[0]) < rest.cached_tokens <= rest.prompt_tokens
    bound = await look(llama, [RED], 2, constraint=Constraint("json_schema", '{"const": 7}'), top_logprobs=1)
    assert (words().spell(bound.ids).strip(), bound.scores[0].top[0][0]) == (b"7", whole.ids[0])


async def test_llama_server_reads_typed_control_tokens_and_its_marker_as_text(llama):
    async with httpx.AsyncClient(base_url=llama.spec.url) as http:
        marker = (await http.get("/props")).json()["media_marker"]
    plain = await look(llama, [RED], 0, question="")
    for typed in ("<end_of_utterance>", "<image>", marker):
        answer = await look(llama, [RED], 0, question=typed)
        assert answer.prompt_tokens - plain.prompt_tokens >= len(words().encode_plain(typed)) > 1


async def test_llama_server_gets_one_bos(llama):
    prompt, [image] = shown(RED)
    without = await ask(llama, prompt[1:], 0, images=[image_at(image.start - 1, RED)])
    assert (await look(llama, [RED], 0)).prompt_tokens == without.prompt_tokens


async def test_llama_server_scores_the_tokens_inside_a_character(llama):
    llama_ids, constraint = words().encode("🦙"), Constraint("choice", '["🦙"]')
    answer = await look(llama, [RED], 4, answer=" 🦙🦙🦙🦙", constraint=constraint, top_logprobs=1)
    assert answer.ids == llama_ids
    assert [score.top[0][0] for score in answer.scores[1:]] == llama_ids[1:]
    assert [score.logprob for score in answer.scores[1:]] == [score.top[0][1] for score in answer.scores[1:]]
    assert await refusal(llama, [RED], 1, generated=llama_ids[:1]) == ("images", "unsupported_setting")


async def test_an_answer_is_cut_to_the_room_that_an_image_leaves(either):
    room = CONTEXT_LENGTH - (await look(either, [RED], 0)).prompt_tokens
    answer = await look(either, [RED], 50, question=QUESTION + " a" * (room - 2))
    assert (len(answer.ids), answer.finish, answer.prompt_tokens) == (2, "length", CONTEXT_LENGTH - 2)
    assert await refusal(either, [RED], 1, question=QUESTION + " a" * room) == (None, "context_length_exceeded")


async def test_no_picture_fails_the_engine(either):
    for size in [(1, 1), (300, 3), (4, 801)]:
        assert await refusal(either, [circle("red", size=size)], 1) == ("images", "unsupported_setting")
    assert await refusal(either, [RED[:60]], 1, constraint=COLOURS) == ("images", None)
    # The narrowest that is sent gets scaled and counted. The long question spares the test its encoding.
    narrow, filler = circle("red", size=(4, 800)), " a" * (CONTEXT_LENGTH - 40)
    assert await refusal(either, [narrow], 1, question=filler) == (None, "context_length_exceeded")
