from math import exp

import pytest

import tokenway
from tests.backends.reference import logits_before, tokenizer
from tests.support.engines import gguf_file, shares_served
from tokenway.backends.local.scheduler import Scheduler

pytestmark = [pytest.mark.slow, shares_served]

MODEL = "gpt-3.5-turbo"
MESSAGES = [{"role": "user", "content": "Grade this essay: 'Cats are good.' Answer with the grade alone."}]
CANDIDATES = ["A", "A+", "Needs more work", " 不及格 🦙", "<|im_end|>"]


def likelihoods(served, **body):
    return served.http.post("/v1/likelihoods", json={"model": MODEL, "candidates": CANDIDATES, **body})


@pytest.mark.parametrize(
    ("given", "ending"),
    [
        ({"messages": MESSAGES}, [2]),
        ({"messages": MESSAGES, "end_of_turn": False}, []),
        ({"prompt": "The essay's grade: "}, []),
    ],
)
def test_likelihoods_are_those_of_a_plain_forward_pass(served, given, ending):
    prompt = served.http.post("/tokenize", json=given).json()["tokens"]
    reply = likelihoods(served, **given).json()
    totals = []
    for text, found in zip(CANDIDATES, reply["data"], strict=True):
        ids = tokenizer().encode_plain(text) + ending
        rows = logits_before(prompt, ids).log_softmax(-1)
        expected = [row[token].item() for row, token in zip(rows, ids, strict=True)]
        totals.append(sum(expected))
        assert (found["text"], found["token_ids"]) == (text, ids)
        assert found["token_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert found["logprob"] == pytest.approx(totals[-1], abs=1e-3)
    shares = [exp(total) / sum(map(exp, totals)) for total in totals]
    assert [found["probability"] for found in reply["data"]] == pytest.approx(shares, rel=2e-3)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["completion_tokens"] == sum(len(found["token_ids"]) for found in reply["data"])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": "a", "candidates": []}, "candidates"),
        ({"prompt": "a", "candidates": ["b"] * 257}, "candidates"),
        ({"prompt": "a", "candidates": ["b", ""]}, "candidates[1]"),
        ({"prompt": "a", "candidates": [" b" * 9000]}, "candidates[0]"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "a", "messages": MESSAGES}, "messages"),
        ({"messages": [{"role": "user", "content": " b" * 9000}]}, "messages"),
    ],
)
def test_a_bad_comparison_names_its_field(served, body, param):
    reply = likelihoods(served, **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_an_in_process_engine_computes_the_shared_prompt_once(monkeypatch):
    computed, record = [], Scheduler.record

    def counting(scheduler, job, span, **outcome):
        computed.extend(span.ids)
        record(scheduler, job, span, **outcome)

    monkeypatch.setattr(Scheduler, "record", counting)
    with tokenway.load(gguf_file("q8_0")) as model:
        messages = [{"role": "user", "content": "Pick a number. " * 10}]
        reply = model.likelihoods(messages=messages, candidates=[str(number) for number in range(10, 50)])
    assert len(reply.data) == 40
    # Each candidate needs the prompt's last position again, for its logits.
    assert reply.usage.prompt_tokens < len(computed) <= reply.usage.total_tokens
