"""The inspector's keys, settings, comparisons, snippets and failures, on fake engines."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import (
    CHAT,
    COMPLETIONS,
    KEY,
    LIMITED_KEY,
    NARROW_KEY,
    ask,
    button,
    copied,
    last_answer,
    script_answers,
    send,
    settle,
    text_of,
    token_texts,
    visit,
)
from tests.support.engines import MODEL
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, wait_for

pytestmark = pytest.mark.outside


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
        expect(page.locator("#notice")).to_contain_text(notice) if notice else None
    expect(page.locator("[name=model] option")).to_have_text(["one", "two"])
    expect(page.locator("#notice")).to_be_empty()
    page.get_by_label("Max tokens").fill("3")
    assert len(token_texts(ask(page, "Hello"))) == 3
    assert all(url.startswith(f"{faked.url}/team/llm/") and KEY not in url for url in [*urls, page.url])


def test_the_chosen_models_and_the_draft_outlast_keys_that_do_not_fit(unlocked):
    key, model, rival = (unlocked.locator(f"[name={name}]") for name in ("key", "model", "rival"))
    model.select_option("two")
    rival.select_option("one")
    unlocked.get_by_label("Message").fill("A draft")
    key.fill("wrong")
    expect(unlocked.locator("#notice")).to_contain_text("refused")
    assert (model.input_value(), rival.input_value()) == ("two", "one")
    key.fill(NARROW_KEY)
    expect(model.locator("option")).to_have_text(["one"])
    key.fill(KEY)
    expect(model).to_have_value("two")
    assert (rival.input_value(), unlocked.get_by_label("Message").input_value()) == ("one", "A draft")


def test_a_failed_list_of_models_is_tried_again_without_losing_the_draft(unlocked):
    unlocked.route("**/v1/models", lambda route: route.abort(), times=1)
    unlocked.reload()
    unlocked.get_by_label("Message").fill("A draft")
    button(unlocked, "Try again").press("Enter")
    expect(button(unlocked, "Send")).to_be_enabled()
    expect(unlocked.get_by_label("Message")).to_have_value("A draft")
    expect(unlocked.get_by_label("Message")).to_be_focused()


def test_a_late_request_for_the_key_leaves_the_focus_in_the_draft(page, faked):
    held = []
    page.route("**/v1/models", lambda route: held.append(route))
    page.goto(faked.url)
    page.get_by_label("Message").fill("A draft")
    wait_for(lambda: settle(page) or held, "the request for the models")
    held[0].continue_()
    expect(page.locator("#notice")).to_contain_text("needs an API key")
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_key_at_its_limit_is_told_how_long_to_wait(page, faked):
    def spend_the_limit_first(route):
        faked.http.post("/tokenize", json={"model": "one", "prompt": "a"}, headers={"x-api-key": LIMITED_KEY})
        route.continue_()

    visit(page, faked.url, key=LIMITED_KEY)
    page.route(CHAT, spend_the_limit_first)
    alert = ask(page, "Hello").get_by_role("alert")
    expect(alert).to_contain_text(re.compile(r"limit of 1 requests per minute.*Wait \d+ s"))


def test_a_wrong_setting_is_marked_while_typing_goes_on(unlocked):
    unlocked.get_by_label("Top p").fill("1.5")
    button(unlocked, "Prompt").click()
    unlocked.get_by_label("Message").press_sequentially("Hello")
    expect(unlocked.locator("#prompt .tokens")).to_contain_text("Hello")
    unlocked.keyboard.type(" there")
    expect(unlocked.get_by_label("Message")).to_have_value("Hello there")
    expect(unlocked.locator("#wrong-setting")).to_contain_text("Top p:")

    unlocked.keyboard.press("Enter")
    expect(unlocked.get_by_label("Top p")).to_be_focused()
    expect(unlocked.get_by_label("Message")).to_have_value("Hello there")


def test_the_prompt_follows_the_system_prompt_as_it_is_typed(unlocked):
    system, prompt = unlocked.get_by_label("System prompt"), unlocked.locator("#prompt")
    button(unlocked, "Prompt").click()
    system.fill("Be brief.")
    expect(prompt).to_contain_text("Be brief.")

    ask(unlocked, "Hello")
    button(unlocked, "Prompt").click()
    expect(prompt).to_contain_text("What was sent for your last message")
    system.fill("Be kind.")
    expect(prompt).to_contain_text(re.compile("What Retry would now send.*Be kind.*Hello", re.DOTALL))
    expect(system).to_be_focused()


def test_a_prompt_that_failed_can_be_tried_again(unlocked):
    unlocked.route(COMPLETIONS, lambda route: route.abort(), times=1)
    button(unlocked, "Prompt").click()
    unlocked.get_by_label("Message").fill("Hello")
    button(unlocked, "Try again").click()
    expect(unlocked.locator("#prompt .status")).to_have_text("scored")
    expect(unlocked.locator("#prompt .error")).to_have_count(0)


def test_the_openapi_description_opens_beside_the_page(unlocked):
    with unlocked.expect_popup() as opened:
        unlocked.get_by_role("link", name="OpenAPI").click()
    with opened.value as tab:
        expect(tab).to_have_url(re.compile("/openapi.json$"))


def test_copied_snippets_repeat_the_request_without_holding_the_key(unlocked):
    pane = ask(unlocked, "it's \"$HOME\" `echo x` !! \\n \\\n\t''' true é🦜\u2028")
    answer = text_of(pane)  # the fake's answer follows from every token of the prompt
    curl, python = copied(unlocked, pane, "curl"), copied(unlocked, pane, "Python")
    assert KEY not in curl + python
    expect(pane).to_contain_text("Set TOKENWAY_API_KEY to your key")
    keyless = subprocess.run(["sh", "-c", curl], env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert "TOKENWAY_API_KEY: set it to your API key" in keyless.stderr

    def run(*command):
        return subprocess.check_output(command, env={**os.environ, "TOKENWAY_API_KEY": KEY}).decode()

    chunks = [json.loads(line[6:]) for line in run("sh", "-c", curl).split("\n") if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == answer
    assert run(sys.executable, "-c", python) == answer


def test_without_a_clipboard_the_snippet_is_shown(unlocked):
    unlocked.evaluate("delete Navigator.prototype.clipboard")
    ask(unlocked, "Hello").get_by_role("button", name="Copy as curl").click()
    assert unlocked.get_by_label("Snippet").input_value().startswith("curl ")
    expect(unlocked.locator("#snippet")).to_contain_text("Set TOKENWAY_API_KEY to your key")


def test_a_stopped_answer_keeps_its_tokens_and_can_be_continued(unlocked):
    unlocked.get_by_label("Max tokens").fill("8000")
    send(unlocked, "Hello")
    expect(unlocked.locator(".token").nth(3)).to_be_attached()
    unlocked.get_by_role("button", name="Stop", exact=True).click()
    expect(last_answer(unlocked).locator(".status")).to_have_text("stopped")
    before = token_texts(last_answer(unlocked))

    unlocked.get_by_label("Max tokens").fill("2")
    with unlocked.expect_request(COMPLETIONS) as sent:
        unlocked.get_by_role("button", name="Continue").click()
    assert sent.value.post_data_json["stop_token_ids"] == [2]  # <|im_end|>
    assert token_texts(last_answer(unlocked))[:-2] == before


@pytest.mark.parametrize(
    ("one", "two", "marked", "verdict"),
    [
        (["a", " b", " c"], ["a", " b", " d"], [" c", " d"], "First difference at token 3."),
        (["a", " b"], ["a", " b", " d"], [" d"], "First difference at token 3 of the second answer."),
        (["a", "b", "c"], ["ab", "d"], ["c", "d"], "token 3 of the first answer and token 2 of the second answer."),
        ([b"\xe4", b"\xbd\xa0"], [b"\xe5", b"\xa5\xbd"], ["", ""], "First difference at token 1."),
        (["a", "b"], ["ab"], [], "The answers are the same"),
    ],
)
def test_side_by_side_marks_the_first_difference(unlocked, one, two, marked, verdict):
    script_answers(unlocked, {"one": one, "two": two})
    unlocked.get_by_label("Compare with").select_option("two")
    ask(unlocked, "Hello")
    expect(unlocked.locator("#chat .verdict")).to_contain_text(verdict)
    assert unlocked.locator(".differs").all_text_contents() == marked


def test_an_answer_whose_connection_closes_keeps_its_tokens_and_says_why(unlocked):
    script_answers(unlocked, {"one": ["so", " far"]}, ending=[])
    pane = ask(unlocked, "Hello")
    expect(pane.get_by_role("alert")).to_contain_text("connection closed")
    assert token_texts(pane) == ["so", " far"]


def test_the_page_has_a_strict_policy_and_can_be_turned_off(faked):
    assert "default-src 'none'" in faked.http.get("/").headers["content-security-policy"]
    with fake_vllm_process() as engine, gateway(MODEL, "--backend", f"vllm={engine.url}", "--no-inspector") as off:
        assert [off.http.get(path).status_code for path in ("/", "/inspector/main.js")] == [404, 404]
