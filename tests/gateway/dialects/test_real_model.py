"""The wire formats, on the real model, against a plain forward pass."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.reference import logits_before, tokenizer
from tests.support.engines import shares_served
from tests.support.gateway import gateway
from tests.support.strict_stream import events, read_strictly

pytestmark = [pytest.mark.slow, shares_served]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
CHINESE = [{"role": "user", "content": "Repeat exactly: 你好世界 你好世界 你好世界"}]
ANSWER = "The capital of France is Paris."


@pytest.fixture
def ask(served):
    def post(path=CHAT, **body):
        reply = served.http.post(path, json={"model": "gpt-3.5-turbo", "temperature": 0, **body})
        assert reply.status_code == 200, reply.text
        return reply.text if body.get("stream") else reply.json()

    return post


def true_logprobs(prompt, ids):
    rows = logits_before(prompt, ids).log_softmax(-1)
    return pytest.approx([rows[i, token].item() for i, token in enumerate(ids)], abs=1e-3)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 3}, {"logit_bias": {"7042": 100}}],
)
def test_chat_logprobs_are_the_models_own(ask, sampling):
    reply = ask(messages=CAPITAL, max_tokens=4, logprobs=True, top_logprobs=3, return_token_ids=True, **sampling)
    choice = reply["choices"][0]
    prompt, ids, entries = reply["prompt_token_ids"], choice["token_ids"], choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == true_logprobs(prompt, ids)
    best = logits_before(prompt, ids).log_softmax(-1).topk(3).values.flatten().tolist()
    assert [top["logprob"] for entry in entries for top in entry["top_logprobs"]] == pytest.approx(best, abs=1e-3)


def test_the_end_of_turn_counts_but_has_no_entry(ask):
    reply = ask(messages=CAPITAL, logprobs=True)
    choice = reply["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == ANSWER
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["content"]) + 1


def test_bytes_spell_an_answer_that_ends_inside_a_character(ask):
    choice = ask(messages=CHINESE, max_tokens=5, logprobs=True)["choices"][0]
    data = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert choice["message"]["content"] == data.decode(errors="replace") == "你好\ufffd"


def test_a_stream_is_strictly_ordered_and_equals_the_whole_reply(ask):
    body = {"messages": CHINESE, "max_tokens": 9, "n": 2, "logprobs": True, "top_logprobs": 2, "stop": "世界"}
    answers, usage = read_strictly(ask(**body, stream=True, stream_options={"include_usage": True}))
    whole = ask(**body)
    assert (usage["completion_tokens"], len(answers)) == (whole["usage"]["completion_tokens"], 2)
    for (content, entries, finish), choice in zip(answers, whole["choices"], strict=True):
        expected = choice["logprobs"]["content"]
        assert (content, finish) == (choice["message"]["content"], choice["finish_reason"]) == ("你好", "stop")
        assert [e["bytes"] for e in entries] == [e["bytes"] for e in expected]
        assert [e["logprob"] for e in entries] == pytest.approx([e["logprob"] for e in expected], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_on_chat_scores_the_rendered_prompt_once(ask, stream):
    reply = ask(messages=CAPITAL, max_tokens=2, n=2, logprobs=1, echo=True, stream=stream)
    if stream:
        reply, *rest = map(json.loads, events(reply)[:-1])
        assert not any("prompt" in chunk for chunk in rest)
    (prompt,) = reply["prompt"]
    ids, (first, *logprobs) = prompt["logprobs"]["token_ids"], prompt["logprobs"]["token_logprobs"]
    assert prompt["text"] == "".join(prompt["logprobs"]["tokens"])
    assert prompt["text"].endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    assert (first, logprobs) == (None, true_logprobs(ids[:1], ids[1:]))


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_on_completions_scores_each_prompt_of_a_batch(ask, max_tokens):
    prompts = [" The capital of France is", "One"]
    reply = ask(COMPLETIONS, prompt=prompts, max_tokens=max_tokens, echo=True, logprobs=2, return_token_ids=True)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        got, ids = choice["logprobs"], choice["prompt_token_ids"] + choice["token_ids"]
        assert choice["text"] == "".join(got["tokens"])
        assert choice["text"].startswith(prompt)
        assert got["text_offset"] == [len("".join(got["tokens"][:i])) for i in range(len(ids))]
        assert (got["token_logprobs"][0], got["top_logprobs"][0]) == (None, None)
        assert got["token_logprobs"][1:] == (true_logprobs(ids[:1], ids[1:]) if ids[1:] else [])
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens


def test_a_seed_repeats_whatever_runs_beside_it(ask):
    def sample(seed):
        reply = ask(COMPLETIONS, prompt="Once upon a time", max_tokens=8, temperature=1.2, seed=seed, n=2)
        return [choice["text"] for choice in reply["choices"]]

    alone = sample(-7)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(sample, [-7, 8, None]))
    assert together[0] == alone
    assert len({text for texts in together for text in texts}) == 6


def test_stop_token_ids_end_an_answer_and_ignore_eos_does_not(ask):
    stopped = ask(messages=CAPITAL, stop_token_ids=tokenizer().encode_plain(" Paris"))["choices"][0]
    assert (stopped["message"]["content"], stopped["finish_reason"]) == ("The capital of France is", "stop")
    endless = ask(messages=CAPITAL, ignore_eos=True, max_tokens=9)["choices"][0]
    assert (endless["message"]["content"], endless["finish_reason"]) == (ANSWER + "<|im_end|>\n", "length")


def test_a_prefill_is_continued(ask):
    messages = [*CAPITAL, {"role": "assistant", "content": "The capital of France"}]
    assert ask(messages=messages, continue_final_message=True)["choices"][0]["message"]["content"] == " is Paris."


def test_a_base_model_serves_completions_and_refuses_chat():
    with gateway("distilbert/distilgpt2", "--name", "base") as base:
        reply = base.http.post(COMPLETIONS, json={"model": "base", "prompt": "1, 2, 3, 4,", "temperature": 0})
        assert reply.json()["choices"][0]["text"].startswith(" 5, 6")
        refusal = base.http.post(CHAT, json={"model": "base", "messages": CAPITAL})
        assert (refusal.status_code, "--template" in refusal.text) == (400, True)
        assert "/v1/completions" in base.output.split("Serving on")[1].splitlines()[0]
