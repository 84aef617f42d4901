"""The inspector's keys, comparisons, snippets and failures, on fake engines."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import ask, copied, last_answer, send, token_texts, visit
from tests.support.engines import MODEL
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

KEY = "tw-inspector-test-key"


@pytest.fixture(scope="module")
def faked():
    with fake_vllm_process(0.01) as engine:
        model = {"source": MODEL, "replicas": [{"backend": "vllm", "url": engine.url, "served_name": MODEL}]}
        models = [{"name": "one", "aliases": ["first"], **model}, {"name": "two", **model}]
        with gateway(config={"models": models, "keys": [{"name": "tester", "key": KEY}]}) as running:
            yield running


@pytest.fixture
def unlocked(page, faked):
    page.add_init_script(f"sessionStorage.setItem('tokenway-key', '{KEY}')")
    visit(page, faked.url)
    return page


def script_answers(page, tokens_by_model, ending=({"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")):
    """Chat requests get these tokens: each is text, bytes, or a pair of text and the delta that carries it."""

    def chunk(token):
        token, delta = token if isinstance(token, tuple) else (token, {})
        data = token if isinstance(token, bytes) else token.encode()
        entry = {"id": 1, "token": data.decode(errors="replace"), "bytes": list(data), "logprob": -1}
        entry["top_logprobs"] = [dict(entry)]
        return {"choices": [{"delta": delta, "logprobs": {"content": [entry]}}], "prompt_token_ids": [1]}

    def answer(route):
        events = [*map(chunk, tokens_by_model[route.request.post_data_json["model"]]), *ending]
        route.fulfill(body="".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events))

    page.route("**/v1/chat/completions", answer)


def test_behind_a_path_prefix_it_asks_for_a_key_and_keeps_it_out_of_urls(page, faked):
    urls = []

    def proxy(route):
        urls.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/team/llm/", "/", 1)))

    page.route("**/*", proxy)
    page.goto(f"{faked.url}/team/llm/")
    expect(page.locator("#notice")).to_contain_text("needs an API key")
    for key, notice in (("wrong", "the API key is not valid"), ("ключ", "holds a character"), (f" {KEY} ", None)):
        page.get_by_label("API key").fill(key)
        page.get_by_label("API key").press("Enter")
        expect(page.locator("#notice")).to_contain_text(notice) if notice else None
    expect(page.locator("[name=model] option")).to_have_text(["one", "two"])
    expect(page.locator("#notice")).to_be_empty()
    page.get_by_label("Max tokens").fill("3")
    assert len(token_texts(ask(page, "Hello"))) == 3
    assert all(url.startswith(f"{faked.url}/team/llm/") and KEY not in url for url in [*urls, page.url])


def test_copied_snippets_repeat_the_request_without_holding_the_key(unlocked):
    pane = ask(unlocked, "it's \"$HOME\" `echo x` !! \\n \\\n\t''' true é🦜\u2028")
    answer = "".join(token_texts(pane))  # the fake's answer follows from every token of the prompt
    curl, python = copied(unlocked, pane, "curl"), copied(unlocked, pane, "Python")
    assert KEY not in curl + python

    def run(*command):
        return subprocess.check_output(command, env={**os.environ, "TOKENWAY_API_KEY": KEY}).decode()

    chunks = [json.loads(line[6:]) for line in run("sh", "-c", curl).split("\n") if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == answer
    assert run(sys.executable, "-c", python) == answer


def test_without_a_clipboard_the_snippet_is_shown(unlocked):
    unlocked.evaluate("delete Navigator.prototype.clipboard")
    ask(unlocked, "Hello").get_by_role("button", name="Copy as curl").click()
    assert unlocked.get_by_label("Snippet").input_value().startswith("curl ")


def test_a_stopped_answer_keeps_its_tokens_and_can_be_continued(unlocked):
    unlocked.get_by_label("Max tokens").fill("8000")
    send(unlocked, "Hello")
    expect(unlocked.locator(".token").nth(3)).to_be_attached()
    unlocked.get_by_role("button", name="Stop", exact=True).click()
    expect(last_answer(unlocked).locator(".status")).to_have_text("stopped")
    before = token_texts(last_answer(unlocked))

    unlocked.get_by_label("Max tokens").fill("2")
    with unlocked.expect_request("**/v1/completions") as sent:
        unlocked.get_by_role("button", name="Continue").click()
    assert sent.value.post_data_json["stop_token_ids"] == [2]  # <|im_end|>
    assert token_texts(last_answer(unlocked))[:-2] == before


@pytest.mark.parametrize(
    ("one", "two", "marked", "verdict"),
    [
        (["a", " b", " c"], ["a", " b", " d"], [" c", " d"], "First difference at token 3"),
        (["a", " b"], ["a", " b", " d"], [" d"], "First difference at token 3"),
        (["a", "b"], ["ab"], [], "The answers are the same"),
    ],
)
def test_side_by_side_marks_the_first_difference(unlocked, one, two, marked, verdict):
    script_answers(unlocked, {"one": one, "two": two})
    unlocked.get_by_label("Compare with").select_option("two")
    ask(unlocked, "Hello")
    expect(unlocked.locator("#chat .verdict")).to_contain_text(verdict)
    assert unlocked.locator(".differs").all_text_contents() == marked


def test_output_stays_text_and_reasoning_is_left_out_of_the_next_turn(unlocked):
    markup = "<img src=x onerror=alert(1)>"
    thought = ["<think>", ("hm", {"reasoning_content": "hm"}), "</think>", "\n"]
    script_answers(unlocked, {"one": [*thought, markup, b"\xe4\xbd", b"\xa0"]})
    pane = ask(unlocked, "Hello")
    assert token_texts(pane)[4:] == [markup, "", "你"]
    assert pane.locator(".thought").all_text_contents() == ["hm", "</think>"]
    pane.locator(".token").nth(4).hover()
    expect(unlocked.locator("#card .row code")).to_have_text(markup.replace(" ", "·"))
    with unlocked.expect_request("**/v1/chat/completions") as sent:
        ask(unlocked, "Again")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [
        "Hello",
        f"{markup}你",
        "Again",
    ]


@pytest.mark.parametrize(
    ("ending", "cause"), [([{"error": {"message": "the engine died"}}], "the engine died"), ([], "connection closed")]
)
def test_an_answer_that_breaks_off_keeps_its_tokens_and_says_why(unlocked, ending, cause):
    script_answers(unlocked, {"one": ["so", " far"]}, ending)
    pane = ask(unlocked, "Hello")
    expect(pane.get_by_role("alert")).to_contain_text(cause)
    assert token_texts(pane) == ["so", " far"]


def test_a_prompt_that_cannot_be_scored_is_still_shown(unlocked):
    refusal = {"error": {"message": "echo: no engine of this model gives prompt logprobs"}}
    unlocked.route("**/v1/completions", lambda route: route.fulfill(status=400, json=refusal))
    unlocked.get_by_label("Raw prompt").check()
    unlocked.get_by_label("Message").fill("Hello there")
    unlocked.get_by_role("button", name="Prompt").click()
    expect(unlocked.locator("#prompt").get_by_role("alert")).to_contain_text("not shaded: no engine")
    assert token_texts(unlocked.locator("#prompt")) == ["Hello", " there"]


def test_the_page_has_a_strict_policy_and_can_be_turned_off(faked):
    assert "default-src 'none'" in faked.http.get("/").headers["content-security-policy"]
    with fake_vllm_process() as engine, gateway(MODEL, "--backend", f"vllm={engine.url}", "--no-inspector") as off:
        assert [off.http.get(path).status_code for path in ("/", "/inspector/main.js")] == [404, 404]
