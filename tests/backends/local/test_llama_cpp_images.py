"""llama.cpp with an mmproj file: SmolVLM, and tiny Qwen-VL and Gemma 3 projectors with random weights."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.backends.local.test_llama_cpp import write_gguf
from tests.backends.local.tiny_projectors import PROJECTORS, read_whole, write_model
from tests.backends.local.toys import ByteVocabulary, answer, compose
from tests.backends.reference import tokenizer
from tests.support.vision import QUESTION, VISION_MODEL, circle, image_at
from tests.support.vision_gguf import vision_gguf
from tokenway.backends import EngineSpec, RequestError, Sampling, SetupError
from tokenway.backends.local.ggml.projector_files import find_projector
from tokenway.backends.local.llama_cpp import create

GREEDY = {"sampling": Sampling(temperature=0), "top_logprobs": 0}


@asynccontextmanager
async def serving(model, vocabulary=None, **options):
    options = {"threads": 1, "cache_tokens": 1024, **options}
    backend = create(EngineSpec(model=str(model), vocabulary=vocabulary or ByteVocabulary(), options=options))
    try:
        yield backend, await backend.connect()
    finally:
        await backend.close()


@pytest.mark.slow
async def test_smolvlm_names_the_colour_of_a_circle():
    vocabulary = tokenizer(VISION_MODEL)
    control = {vocabulary.token_bytes(token): token for token in vocabulary.control_ids}
    before = [control[b"<|im_start|>"], *vocabulary.encode_plain("User:")]
    after = [
        *vocabulary.encode_plain(QUESTION),
        control[b"<end_of_utterance>"],
        *vocabulary.encode_plain("\nAssistant:"),
    ]

    def ask(picture):
        prompt, images = [*before, control[b"<image>"], *after], [image_at(len(before), picture)]
        return answer(backend, prompt=prompt, images=images, max_tokens=5, **GREEDY)

    async with serving(vision_gguf()[0], vocabulary) as (backend, _):  # the projector is found beside it
        text = answer(backend, prompt=before, max_tokens=16)
        _, red, again = await asyncio.gather(text, ask(circle("red")), ask(circle("red")))
        with pytest.raises(RequestError, match="4000x1 pixels") as caught:
            await ask(circle("red", size=(4000, 1)))
    for step in (red, again):
        assert b"red" in b"".join(map(vocabulary.token_bytes, step.ids)).lower()
    assert again.cached_tokens == again.prompt_tokens - 1 > 64
    assert caught.value.param == "images"


@pytest.mark.parametrize("projector", PROJECTORS)
async def test_images_in_a_shared_cache_equal_llama_cpps_own_reading(tmp_path, projector):
    """Qwen-VL's take fewer positions than cells. Gemma 3's must be computed at once, however small a step is."""
    files = write_model(tmp_path, projector)
    wide, tall = circle("red", size=(32, 16)), circle("blue", size=(12, 24))
    chats = [["a", wide, "b", tall, "which"], ["a", tall, "b"], ["only-text"]]
    later = [chats[0], ["a", wide, "b", tall, "why"], ["a", wide, "c", wide, "d"]]  # cut short, copied, and in part

    def ask(chat):
        return answer(backend, **compose(chat, b"#"), max_tokens=1, top_logprobs=100)

    async with serving(files[0], mmproj=str(files[1]), batch_tokens=5) as (backend, _):
        steps = [*await asyncio.gather(*map(ask, chats)), *[await ask(chat) for chat in later]]
    for chat, step in zip(chats + later, steps, strict=True):
        expected, length = read_whole(*files, chat)
        ids, found = zip(*step.scores[0].top, strict=True)
        assert found == pytest.approx(expected[list(ids)], abs=0.05)  # the cache is float16
        assert step.prompt_tokens == (length if len(chat) > 1 else None)
    assert [step.prompt_tokens - step.cached_tokens for step in steps[3:5]] == [1, 1]


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("a-Q4_K_M a-UD-IQ2_XXS mmproj-F16", "mmproj-F16"),
        ("a-Q8_0-00001-of-00002 a-Q8_0-00002-of-00002 mmproj-model-f16", "mmproj-model-f16"),
        ("a-4b.Q8_0 a-12b.Q8_0 a-4b.mmproj-f16 a-12b.mmproj-f16", "a-4b.mmproj-f16"),
        ("a-Q8_0 b-Q8_0 mmproj-F16", None),
        ("a-Q8_0 mmproj-b-f16", None),
        ("a-Q8_0 mmproj-F16 mmproj-BF16", None),
    ],
)
def test_a_projector_beside_the_model_is_taken_only_if_it_can_be_no_others(tmp_path, caplog, files, found):
    paths = [tmp_path / f"{name}.gguf" for name in files.split()]
    for path in paths:
        path.touch()
    assert find_projector(paths[0]) == (found and tmp_path / f"{found}.gguf")
    assert ("the option mmproj" in caplog.text) == (not found)


async def test_a_projector_that_does_not_load_stops_the_start_only_if_it_was_named(tmp_path, monkeypatch, caplog):
    model, projector = write_gguf(tmp_path), tmp_path / "mmproj-f16.gguf"
    projector.write_bytes(b"x" * 99)
    async with serving(model, mmproj="none"):
        assert not caplog.text
    async with serving(model) as (_, capabilities):
        assert capabilities.max_images == 0
        assert "will take text only" in caplog.text
    for path, cause in [(projector, "this model's mmproj file"), (tmp_path, "is not a file")]:
        with pytest.raises(SetupError, match=cause):
            await create(
                EngineSpec(model=str(model), vocabulary=ByteVocabulary(), options={"mmproj": str(path)})
            ).connect()
