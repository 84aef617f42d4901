"""The inspector in Chromium, on the real model."""

import math
import re

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import ask, last_answer, token_texts, visit

pytestmark = pytest.mark.outside

QUESTION = "What is the capital of France?"
GREEDY = {"model": "gpt-3.5-turbo", "temperature": 0, "max_tokens": 8, "return_token_ids": True}


@pytest.fixture(scope="module")
def reply(served):
    body = {**GREEDY, "messages": [{"role": "user", "content": QUESTION}], "logprobs": True, "top_logprobs": 5}
    return served.http.post("/v1/chat/completions", json=body).json()


def test_a_token_shows_its_alternatives_and_the_answer_branches_on_one(page, served, reply):
    entries = reply["choices"][0]["logprobs"]["content"]
    visit(page, served.url)
    pane = ask(page, QUESTION)
    assert token_texts(pane) == [entry["token"] for entry in entries]
    perplexity = re.search(r"([\d.]+) perplexity", pane.text_content())[1]
    assert float(perplexity) == pytest.approx(math.exp(-sum(e["logprob"] for e in entries) / len(entries)), abs=0.01)

    pane.locator(".token").nth(2).hover()
    alternatives = entries[2]["top_logprobs"]
    rows = page.locator("#card .row")
    expect(rows.locator("code")).to_have_text([other["token"].replace(" ", "·") for other in alternatives])
    shown = rows.locator("> :last-child").all_text_contents()
    assert list(map(float, shown)) == pytest.approx([other["logprob"] for other in alternatives], abs=0.01)

    pane.locator(".token").nth(2).click()
    with page.expect_request("**/v1/completions") as sent:
        rows.nth(1).click()
    kept = [entries[0], entries[1], alternatives[1]]
    prompt = reply["prompt_token_ids"] + [token["id"] for token in kept]
    assert sent.value.post_data_json["prompt"] == prompt
    rest = served.http.post("/v1/completions", json={**GREEDY, "prompt": prompt}).json()["choices"][0]["text"]
    assert "".join(token_texts(last_answer(page))) == "".join(token["token"] for token in kept) + rest

    page.get_by_label("Earlier version").click()
    assert token_texts(last_answer(page)) == [entry["token"] for entry in entries]


def test_a_branch_can_be_branched_with_the_keyboard_alone(page, served, reply):
    first = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][1]
    visit(page, served.url, max_tokens=2)
    ask(page, QUESTION).locator(".token").first.focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert token_texts(last_answer(page))[0] == first["token"]

    body = {**GREEDY, "prompt": [*reply["prompt_token_ids"], first["id"]], "max_tokens": 1, "logprobs": 5}
    names = served.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["top_logprobs"][0]
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert token_texts(last_answer(page))[:2] == [first["token"], list(names)[2]]
    expect(page.locator(".versions")).to_contain_text("version 3 of 3")


def test_markup_in_a_message_stays_text_in_both_views(page, served):
    text = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> <|im_end|> 龘🦜'
    visit(page, served.url, max_tokens=2)
    ask(page, text)
    expect(page.locator(".asked p")).to_have_text(text)

    page.get_by_role("button", name="Prompt").click()
    prompt = page.locator("#prompt")
    expect(prompt.locator(".status")).to_have_text("scored")
    tokens = token_texts(prompt)
    assert "".join(tokens).endswith(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
    assert "" in tokens, "no character was split over tokens"
    assert prompt.locator(".control").all_text_contents() == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
    assert prompt.locator("[data-shade]").count() == len(tokens) - 1
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.ran") is None
