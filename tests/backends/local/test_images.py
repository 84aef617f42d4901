"""Images in the scheduler and the backend, on a toy model whose logits depend on every cell."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from tests.backends.local.toys import ByteVocabulary, ToyModel, answer
from tests.support.vision import circle, image_at
from tokenway.backends import Constraint, RequestError, Sampling
from tokenway.backends.local.backend import LocalBackend
from tokenway.backends.local.vision import ImageBlock, Vision

TEXT = list(b"see: # and say what it is")
AT = TEXT.index(ord("#"))
SEEDED = {"sampling": Sampling(seed=1, repetition_penalty=1.5), "top_logprobs": 0}


class ToyVision(Vision):
    """A token for each column of pixels, between brackets."""

    def __init__(self):
        super().__init__()
        self.threads = []
        self.around = b"[", b"]"

    def preprocess(self, picture, placeholder):
        self.threads.append(threading.current_thread().name)
        if picture.width == 1:
            raise ValueError("it is too narrow")
        block = ImageBlock()
        block.length = block.positions = picture.width
        return [*self.around[0], block, *self.around[1]]


class Paragraphs(ByteVocabulary):
    def encode_plain(self, text):
        return list(text.replace("\n\n", "\f").encode())


@asynccontextmanager
async def seeing(**limits):
    model = ToyModel(**limits)
    model.vision = ToyVision()
    backend = LocalBackend(lambda: model, Paragraphs())
    assert (await backend.connect()).max_images
    try:
        yield backend, model
    finally:
        await backend.close()


def picture(colour="red", width=100, at=AT):
    return image_at(at, circle(colour, size=(width, 8)))


def ask(backend, *images, **fields):
    return answer(backend, **{"prompt": TEXT, "max_tokens": 3, "images": images, **SEEDED} | fields)


def images_read(model):
    return [len(span.ids) for spans in model.steps for span in spans if span.image]


async def test_an_image_is_preprocessed_and_read_once_and_another_shares_nothing_of_it():
    async with seeing() as (backend, model):
        first, *others = await asyncio.gather(*(ask(backend, picture()) for _ in range(3)))
        blue = await ask(backend, picture("blue"))
        assert images_read(model) == [100, 100]  # whole, though a step is 32 tokens
        assert model.vision.threads == ["tokenway-images_0"] * 2
    assert first.prompt_tokens == len(TEXT) + 101
    assert [(step.ids, step.cached_tokens) for step in others] == [(first.ids, first.prompt_tokens - 1)] * 2
    assert blue.cached_tokens == AT + 1
    assert blue.scores != first.scores


async def test_eviction_leaves_no_part_of_an_image():
    async with seeing(context_length=200, cache_tokens=200) as (backend, model):
        first = await ask(backend, picture())
        await ask(backend, prompt=[1] * 100)  # takes the cells of the image's end
        again = await ask(backend, picture())
    assert (again.ids, again.cached_tokens) == (first.ids, AT + 1)
    assert images_read(model) == [100, 100]


async def test_a_prompt_that_ends_in_an_image_reads_it_again_or_is_refused():
    async with seeing() as (backend, model):
        model.vision.around = b"", b""
        first, again = [await ask(backend, picture(), prompt=TEXT[: AT + 1]) for _ in range(2)]
        assert (again.ids, again.cached_tokens) == (first.ids, AT)
        model.vision.predicts_from_blocks = False
        with pytest.raises(RequestError, match="some text after"):
            await ask(backend, picture(), prompt=TEXT[: AT + 1])


async def test_an_answer_is_resumed_scored_and_constrained_as_for_text():
    async with seeing() as (backend, _):
        whole = await ask(backend, picture(), max_tokens=6)
        rest = await ask(backend, picture(), generated=whole.ids[:3])
        scored = await ask(backend, picture(), prompt=TEXT + whole.ids, score_prompt_from=len(TEXT), max_tokens=0)
        chosen = await ask(backend, picture(), constraint=Constraint("choice", '["red"]'))
    assert rest.ids == whole.ids[3:]
    assert scored.prompt_scores == whole.scores
    assert bytes(chosen.ids) == b"red"


async def test_white_space_around_an_image_joins_that_of_the_text_unless_it_is_scored():
    async with seeing() as (backend, model):
        model.vision.around = b"\n", b"\n"
        images, prompt = [picture(width=2, at=1), picture(width=2, at=2)], list(b"\n##\na")
        await ask(backend, *images, prompt=prompt, max_tokens=1)
        assert bytes(token for spans in model.steps for token in spans[0].ids if token >= 0) == b"\f\f\fa"
        assert len((await ask(backend, *images, prompt=prompt, score_prompt_from=3)).prompt_scores) == 2


async def test_the_answer_is_cut_to_the_room_that_the_images_leave():
    async with seeing(context_length=len(TEXT) + 103) as (backend, _):
        cut = await ask(backend, picture(), max_tokens=1000)
        assert (len(cut.ids), cut.finish) == (2, "length")
        assert (await ask(backend, picture(), generated=cut.ids)).finish == "length"
        with pytest.raises(RequestError, match=r"is 128 tokens.* has 128 ") as caught:
            await ask(backend, picture(width=102))
        assert caught.value.code == "context_length_exceeded"


async def test_images_beyond_the_context_are_not_preprocessed():
    async with seeing(context_length=150) as (backend, model):
        with pytest.raises(RequestError, match="has over 208"):
            await ask(backend, *(picture(width=100 + at, at=at) for at in range(1, 9)))
        assert len(model.vision.threads) == 2


async def test_an_image_that_cannot_be_taken_is_the_requests_fault():
    async with seeing() as (backend, model):
        with pytest.raises(RequestError, match="image 2: it is too narrow") as caught:
            await ask(backend, picture(at=0), picture(width=1))
        assert caught.value.param == "images"
        with pytest.raises(RequestError, match="image 1"):
            await ask(backend, image_at(AT, circle("red")[:200]))
        model.vision = None
        with pytest.raises(RequestError, match="does not take images"):
            await ask(backend, picture())
