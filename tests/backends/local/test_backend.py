import asyncio
import subprocess
import sys
import threading
import traceback

import pytest

from tests.backends.local.toys import ByteVocabulary, ToyModel, answer
from tokenway.backends import EngineError, EngineSpec, RequestError, Sampling, SetupError, Step, TokenRequest
from tokenway.backends.local import llama_cpp, transformers
from tokenway.backends.local.backend import LocalBackend, merge
from tokenway.backends.local.scheduler import Scheduler
from tokenway.backends.local.worker import Mailbox


@pytest.fixture
async def connect():
    backends = []

    async def connect(model):
        backends.append(LocalBackend(lambda: model, ByteVocabulary()))
        await backends[-1].connect()
        return backends[-1]

    yield connect
    for backend in backends:
        await backend.close()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def test_the_model_loads_once_off_the_event_loop_even_if_a_caller_gives_up():
    go_on, loads = threading.Event(), []

    def load():
        loads.append(ToyModel())
        go_on.wait(60)
        return loads[-1]

    backend = LocalBackend(load, ByteVocabulary())
    impatient, patient = asyncio.create_task(backend.connect()), asyncio.create_task(backend.connect())
    await until(lambda: loads)
    impatient.cancel()
    go_on.set()
    assert await patient == await backend.connect()
    await backend.close()
    assert [model.closed for model in loads] == [True]


async def test_tokens_that_pile_up_go_out_as_one_step(connect):
    first_read, piled_up, last_read = threading.Event(), threading.Event(), threading.Event()

    def pace(spans):
        if spans[0].start == 1:
            first_read.wait(60)
        if spans[0].start == 6:
            piled_up.set()
            last_read.wait(60)

    backend = await connect(ToyModel(before_step=pace))
    stream = backend.generate(TokenRequest(prompt=[1], max_tokens=7, top_logprobs=0))
    assert len((await anext(stream)).ids) == 1
    first_read.set()
    await asyncio.to_thread(piled_up.wait, 60)
    step = await anext(stream)
    last_read.set()
    assert (len(step.ids), len(step.scores), step.finish) == (5, 5, None)
    assert [step.finish async for step in stream] == ["length"]


async def test_an_error_comes_after_the_tokens_that_piled_up_before_it():
    mailbox = Mailbox()
    for outcome in (Step([1]), Step([2]), EngineError("first"), EngineError("second")):
        mailbox.put_nowait(outcome)
    assert merge(await mailbox.take()).ids == [1, 2]
    with pytest.raises(EngineError, match="first"):
        await mailbox.take()


async def test_the_event_loop_is_woken_once_a_step(connect, monkeypatch):
    model = ToyModel(max_concurrency=8)
    backend = await connect(model)
    loop, wake_ups = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args, **rest: wake_ups.append(wake(*args, **rest)))
    await asyncio.gather(*(answer(backend, prompt=[token], max_tokens=50) for token in range(8)))
    assert len(wake_ups) <= len(model.steps) < 8 * 50


async def test_closing_a_stream_frees_its_place(connect):
    closed = threading.Event()
    model = ToyModel(max_concurrency=1, before_step=lambda spans: spans[0].start and closed.wait(60))
    backend = await connect(model)
    stream = backend.generate(TokenRequest(prompt=[1], max_tokens=500))
    await anext(stream)
    await stream.aclose()
    closed.set()
    await answer(backend, prompt=[2], max_tokens=1)
    assert len(model.steps) <= 3


async def test_padding_beyond_the_vocabulary_is_never_sampled_or_listed(connect):
    backend = await connect(ToyModel(vocabulary_size=4000))
    step = await answer(backend, prompt=[1], max_tokens=30, top_logprobs=5)
    assert max(*step.ids, *(token for score in step.scores for token, _ in score.top)) < ByteVocabulary.size


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [257]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1], "sampling": Sampling(logit_bias={257: 1})}, "logit_bias"),
    ],
)
async def test_an_id_that_the_model_lacks_is_refused(connect, fields, param):
    with pytest.raises(RequestError) as refusal:
        await answer(await connect(ToyModel()), max_tokens=1, **fields)
    assert refusal.value.param == param


async def test_the_context_can_be_filled_but_not_exceeded(connect):
    backend = await connect(ToyModel(context_length=20, cache_tokens=20))
    assert len((await answer(backend, prompt=[1] * 10, generated=[2] * 5, max_tokens=5)).ids) == 5
    with pytest.raises(RequestError) as refusal:
        await answer(backend, prompt=[1] * 10, generated=[2] * 5, max_tokens=6)
    assert refusal.value.code == "context_length_exceeded"


async def test_a_request_with_nothing_to_compute_finishes_at_once(connect):
    model = ToyModel()
    step = await answer(await connect(model), prompt=[1], max_tokens=0, top_logprobs=0, score_prompt_from=1)
    assert (step, model.steps) == (Step(ids=[], scores=[], finish="length", prompt_scores=[]), [])


@pytest.mark.parametrize("step", ["sample", "score"])
async def test_a_bug_in_sampling_or_scoring_is_not_the_replicas_fault(connect, monkeypatch, step):
    def buggy(*_):
        raise IndexError("off by one")

    backend = await connect(ToyModel())
    with monkeypatch.context() as patch:
        patch.setattr(f"tokenway.backends.local.picks.{step}", buggy)
        with pytest.raises(IndexError, match="off by one") as bug:
            await answer(backend, prompt=[1], max_tokens=1, top_logprobs=0)
    assert "in buggy" in "".join(traceback.format_exception(bug.value))
    await backend.probe()
    assert (await answer(backend, prompt=[1], max_tokens=1)).finish == "length"


async def test_an_engine_that_crashes_fails_its_streams_and_is_loaded_again(connect, monkeypatch):
    backend = await connect(ToyModel())
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "plan", lambda self: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            await answer(backend, prompt=[1], max_tokens=1)
    with pytest.raises(EngineError):
        await backend.probe()
    await backend.connect()
    assert (await answer(backend, prompt=[1], max_tokens=1)).finish == "length"


@pytest.mark.parametrize(
    ("adapter", "fields", "cause"),
    [
        (transformers, {"options": {"gpu_layers": 1}}, "no option 'gpu_layers': choose from .*device"),
        (transformers, {"options": {"dtype": "int4"}}, "choose from .*bfloat16"),
        (llama_cpp, {"options": {"dtype": "float32"}}, "no option 'dtype'"),
        (llama_cpp, {"options": {"threads": "many"}}, "threads"),
        (llama_cpp, {"options": {"max_concurrency": 0}}, "max_concurrency"),
        (llama_cpp, {"embeddings": True, "options": {"cache_tokens": 9}}, "keeps no cache"),
    ],
)
def test_a_bad_option_is_refused_by_name(adapter, fields, cause):
    with pytest.raises(SetupError, match=cause):
        adapter.create(EngineSpec(model="any", vocabulary=ByteVocabulary(), **fields))


@pytest.mark.parametrize(
    ("adapter", "module", "extra"), [(transformers, "torch", "transformers"), (llama_cpp, "llama_cpp", "llama-cpp")]
)
def test_a_missing_extra_is_named(adapter, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"pip install '\.\[{extra}\]'"):
        adapter.create(EngineSpec(model="any", vocabulary=ByteVocabulary()))


def test_creating_an_adapter_imports_no_engine():
    script = """
import sys
from tokenway.backends import EngineSpec
from tokenway.backends.local import llama_cpp, transformers
assert all(adapter.create(EngineSpec(model="any", vocabulary=None)).in_process for adapter in (llama_cpp, transformers))
assert not {"torch", "transformers", "llama_cpp", "llguidance"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
