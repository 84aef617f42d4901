"""Reasoning, calls and constraints together, from the engine's tokens to the chat reply."""

import json
from random import Random

import openai
import pytest

from tests.agents.scripted import VERDICT, WEATHER, call, scripted_gateway
from tests.agents.scripted_engine import CONTEXT_LENGTH
from tests.backends.reference import tokenizer

pytestmark = pytest.mark.slow

FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
FITS = '{"ok": true}'
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def scripted():
    with scripted_gateway() as running:
        yield running


def ask(scripted, model, **body):
    """The reply's parts, once the stream is known to add up to the same."""
    create = scripted.openai.chat.completions.create
    body |= {"model": model, "messages": HELLO, "logprobs": True}
    *chunks, last = create(**body, stream=True, stream_options={"include_usage": True})
    whole = create(**body)
    choices = [chunk.choices[0] for chunk in chunks]
    parts = _parts([choice.delta for choice in choices], choices, last.usage)
    assert parts == _parts([whole.choices[0].message], whole.choices, whole.usage)
    return parts


def _parts(messages, choices, usage):
    parts = {
        field: "".join(getattr(message, field, None) or "" for message in messages)
        for field in ("reasoning", "reasoning_content", "content")
    }
    assert parts.pop("reasoning_content") == parts["reasoning"]
    calls = [each.function for message in messages for each in message.tool_calls or ()]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    return parts | {
        "calls": [(function.name, json.loads(function.arguments)) for function in calls],
        "finish": choices[-1].finish_reason,
        "scored": "".join(entry.token for entry in entries),
        "tokens": usage.completion_tokens,
        "reasoning_tokens": usage.completion_tokens_details.reasoning_tokens,
    }


def count(*pieces):
    return sum(len(tokenizer().encode_plain(piece)) for piece in pieces)


def pick(parts, *names):
    return tuple(parts[name] for name in names)


blocks = pytest.mark.parametrize(
    ("model", "block"), [("opens", "Let me see.\n</think>"), ("thinks", "<think>\nLet me see.\n</think>")]
)
steps = pytest.mark.parametrize("step", [1, 3, 100])


@blocks
@steps
def test_a_block_is_reasoning_and_its_tokens_are_counted(scripted, model, block, step):
    scripted.says(block, "\n\nHi!", step=step)
    assert ask(scripted, model) == {
        "reasoning": "Let me see.",
        "content": "Hi!",
        "calls": [],
        "finish": "stop",
        "scored": block + "\n\nHi!",
        "tokens": count(block, "\n\nHi!") + 1,
        "reasoning_tokens": count(block),
    }


def test_a_block_is_found_though_the_template_knows_of_none(scripted):
    scripted.says("<think>Hm.</think>Hi!")
    assert pick(ask(scripted, "plain"), "reasoning", "content") == ("Hm.", "Hi!")


@blocks
@steps
def test_only_the_answer_is_constrained(scripted, model, block, step):
    scripted.says(block, "\n\nProse.", constrained=FITS, step=step)
    assert ask(scripted, model, response_format=FORMAT, max_tokens=50) == {
        "reasoning": "Let me see.",
        "content": FITS,
        "calls": [],
        "finish": "stop",
        "scored": block + FITS,
        "tokens": count(block, FITS) + 1,
        "reasoning_tokens": count(block),
    }
    free, answer = scripted.requests[:2]
    assert free["constraint"] is None and free["sampling"]["logit_bias"]["2"] == -100
    assert (answer["constraint"]["start"], answer["max_tokens"]) == (count(block), 50 - count(block))
    assert answer["sampling"]["logit_bias"] == {}


def test_a_token_that_runs_past_the_closing_tag_does_not_spoil_the_answer(scripted):
    assert count('>"') == 1
    scripted.says("Hm.</think", '>"', constrained=FITS)
    parts = ask(scripted, "opens", response_format=FORMAT)
    assert pick(parts, "reasoning", "content", "scored") == ("Hm.", FITS, "Hm.</think>" + FITS)


@pytest.mark.parametrize("form", [FORMAT, {"type": "text"}])
@pytest.mark.parametrize(
    ("limit", "reasoning"), [(0, ""), (2, "Let me"), (count("Let me see", "</think>"), "Let me see")]
)
def test_length_reached_in_the_block_leaves_no_content(scripted, form, limit, reasoning):
    scripted.says("Let me see", "</think>", "Hi!", constrained=FITS)
    parts = ask(scripted, "opens", response_format=form, max_tokens=limit)
    assert pick(parts, "reasoning", "content", "finish", "reasoning_tokens") == (reasoning, "", "length", limit)


def test_a_block_that_ends_as_the_context_does_is_a_length(scripted):
    prompt = scripted.http.post("/tokenize", json={"model": "opens", "messages": HELLO}).json()["count"]
    words = Random(0).choices([" so", " and"], k=CONTEXT_LENGTH - prompt - count("</think>"))  # and no loop
    scripted.says("".join(words), "</think>", constrained=FITS, step=100)
    assert pick(ask(scripted, "opens", response_format=FORMAT), "content", "finish") == ("", "length")


@steps
@pytest.mark.parametrize("free", ["Prose.", "\n<thin air>"])
def test_an_answer_with_no_block_starts_over_under_the_constraint(scripted, free, step):
    scripted.says(free, constrained=FITS, step=step)
    parts = ask(scripted, "thinks", response_format=FORMAT)
    assert pick(parts, "reasoning", "content", "scored", "tokens") == ("", FITS, FITS, count(FITS) + 1)


def test_with_thinking_off_the_constraint_holds_from_the_start(scripted):
    scripted.says(constrained=FITS)
    assert ask(scripted, "thinks", response_format=FORMAT, reasoning_effort="none")["content"] == FITS
    assert all(request["constraint"] for request in scripted.requests)


def test_a_forced_call_follows_the_block(scripted):
    scripted.says("Hm.</think>", constrained='{"city": "Oslo"}')
    parts = ask(scripted, "opens", tools=TOOLS, tool_choice="required")
    assert pick(parts, "reasoning", "content", "calls") == ("Hm.", "", [("weather", {"city": "Oslo"})])


OSLO_AND_ROME = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
families = pytest.mark.parametrize(
    ("model", "text"),
    [
        ("plain", f"{call('Oslo')}\n{call('Rome')}"),
        ("hermes", f"{call('Oslo')}\n{call('Rome')}"),
        ("llama3", "; ".join(json.dumps({"name": name, "parameters": given}) for name, given in OSLO_AND_ROME)),
        ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]{"city": "Rome"}'),
    ],
    ids=["described", "hermes", "llama3", "mistral"],
)


@families
@pytest.mark.parametrize("form", [FORMAT, {"type": "text"}], ids=["with a format", "alone"])
def test_each_familys_calls_are_found(scripted, model, text, form):
    scripted.says(text, constrained=FITS, step=2)
    parts = ask(scripted, model, tools=TOOLS, response_format=form)
    assert pick(parts, "content", "calls", "finish", "scored") == ("", OSLO_AND_ROME, "tool_calls", text)
    assert "weather" in scripted.prompt
    parts = ask(scripted, model, tools=TOOLS, response_format=form, parallel_tool_calls=False)
    assert pick(parts, "content", "calls", "finish") == ("", OSLO_AND_ROME[:1], "tool_calls")


NOT_CALLS = ["It rains.", call("Oslo", "unknown"), '<tool_call>\n{"name": "weather", "argu']


@pytest.mark.parametrize(("text", "content"), list(zip(NOT_CALLS, ["It rains.", "", ""], strict=True)))
def test_prose_is_content_and_a_call_that_cannot_be_delivered_leaves_no_markup(scripted, text, content):
    scripted.says(text)
    assert pick(ask(scripted, "hermes", tools=TOOLS), "content", "calls", "finish") == (content, [], "stop")


@steps
@pytest.mark.parametrize("text", [*NOT_CALLS, "", "It rains. " * 30 + call("Oslo")], ids=range(5))
def test_with_tools_and_a_format_what_is_not_a_call_starts_over(scripted, text, step):
    scripted.says(text, constrained=FITS, step=step)
    parts = ask(scripted, "hermes", tools=TOOLS, response_format=FORMAT)
    assert pick(parts, "content", "calls", "finish", "tokens") == (FITS, [], "stop", count(FITS) + 1)


@steps
def test_with_tools_and_a_format_words_beside_a_call_are_not_content(scripted, step):
    scripted.says("Hm.</think>", " I will look.", call("Oslo"), constrained=FITS, step=step)
    parts = ask(scripted, "opens", tools=TOOLS, response_format=FORMAT)
    assert pick(parts, "reasoning", "content", "calls") == ("Hm.I will look.", "", OSLO_AND_ROME[:1])


def test_with_tools_and_a_format_a_call_cut_short_is_a_length(scripted):
    scripted.says(call("Oslo"), constrained=FITS)
    parts = ask(scripted, "hermes", tools=TOOLS, response_format=FORMAT, max_tokens=12)
    assert pick(parts, "content", "calls", "finish") == ("", [], "length")


def test_an_answer_that_breaks_its_constraint_is_an_error(scripted):
    scripted.says("Prose.", constrained='{"ok": 1}')
    with pytest.raises(openai.APIError) as failure:
        ask(scripted, "hermes", tools=TOOLS, response_format=FORMAT)
    assert failure.value.code == "constraint_not_enforced"


def test_a_constrained_stream_that_no_engine_can_take_up_ends_with_an_error(scripted):
    scripted.says(constrained=FITS, dies_after=3)
    chunks = []
    with pytest.raises(openai.APIError) as failure:
        chunks.extend(
            scripted.openai.chat.completions.create(model="plain", messages=HELLO, response_format=FORMAT, stream=True)
        )
    assert failure.value.code == "engine_failed"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == '{"ok":'
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        ("/v1/chat/completions", lambda strict: {"function": {"name": "weather", "parameters": WEATHER, **strict}}),
        ("/v1/responses", lambda strict: {"type": "function", "name": "weather", "parameters": WEATHER, **strict}),
        ("/v1/messages", lambda strict: {"name": "weather", "input_schema": WEATHER, **strict}),
    ],
)
def test_a_strict_tool_never_gets_a_call_that_does_not_fit(scripted, path, tool):
    def status(**strict):
        asked = {"input": HELLO} if "responses" in path else {"messages": HELLO, "max_tokens": 99}
        return scripted.http.post(path, json={"model": "plain", "tools": [tool(strict)], **asked}).status_code

    scripted.says(call("Oslo"))
    assert status(strict=True) == 200
    scripted.says(call("Oslo").replace('"Oslo"', "7"))
    assert (status(strict=True), status()) == (502, 200)


@steps
def test_a_whole_reply_has_the_blocks_of_its_stream_in_order(scripted, step):
    scripted.says("Hm.</think>", "First.", call("Oslo"), " Then.", call("Rome"), " Done.", step=step)
    body = {"model": "opens", "messages": HELLO, "max_tokens": 200, "thinking": {"type": "adaptive"}}
    body["tools"] = [{"name": "weather", "input_schema": WEATHER}]
    started = [each["content_block"] for each in scripted.events("/v1/messages", **body) if "content_block" in each]
    whole = scripted.http.post("/v1/messages", json=body).json()["content"]
    assert [block["type"] for block in whole] == [block["type"] for block in started]
    assert [block.get("text") for block in whole] == [None, "First.", None, " Then.", None, " Done."]

    body = {"model": "opens", "input": HELLO, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    done = [each["item"] for each in scripted.events("/v1/responses", **body) if each["type"].endswith("item.done")]
    whole = scripted.http.post("/v1/responses", json=body).json()["output"]
    assert [(item["type"], item.get("content")) for item in whole] == [(it["type"], it.get("content")) for it in done]
    assert len(whole) == 6
