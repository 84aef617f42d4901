"""Every template that llama.cpp and TRL collect. What each should give comes from transformers' own renderer."""

import json
from pathlib import Path

import pytest

from tests.gateway.text.formats.family_table import rows, speaker
from tests.support.published_templates import templates
from tokenway.gateway.schema import Chat, Message, Tool, ToolCall, Toolset

pytestmark = pytest.mark.slow

PROPERTIES = {"city": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "N."}}
TOOL = Tool("get_weather", "Tells the weather.", {"type": "object", "properties": PROPERTIES, "required": ["city"]})
ARGUMENTS = {"city": "São Paulo 12", "days": 3}
USER = Message("user", "Question")


def faults(check):
    """By template."""
    return {name: fault for name in templates() if (fault := check(speaker(name)))}


def theirs(model, messages, **variables):
    """None where the template refuses."""
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {**model.tokenizer.special_tokens, **variables}
    try:
        return render_jinja_template([messages], chat_template=model.format.template.source, **variables)[0][0]
    except Exception:
        return None


def completion(model, turn, *later, **variables):
    """The prompt for a turn, and the ids that the template writes for that turn, where the one leads to the other."""
    asked = [{"role": "user", "content": USER.content}]
    for switch in ({}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}):
        prompt = theirs(model, asked, add_generation_prompt=True, **variables, **switch)
        whole = theirs(model, [*asked, {"role": "assistant", **turn}, *later], **variables, **switch)
        if prompt and whole and whole.startswith(prompt):
            return prompt, model.tokenizer.encode(whole[len(prompt) :])
    return "", []


def test_the_manuals_table_says_which_formats_are_found():
    manual = (Path(__file__).parents[4] / "docs/formats.md").read_text()
    assert manual.partition("| Calls | Reasoning | Templates |\n|---|---|---|\n")[2].splitlines() == [*rows()]


def test_a_plain_prompt_is_the_templates_own():
    def check(model):
        expected = theirs(model, [{"role": "user", "content": USER.content}], add_generation_prompt=True)
        text = model.format.render(Chat([USER])).text
        return USER.content not in text or (expected and USER.content in expected and text != expected)

    assert faults(check) == {}


def test_no_text_of_an_agents_conversation_is_lost():
    calls = [ToolCall(TOOL.name, json.dumps({"city": city}), f"toolu_{city}") for city in ("Oslo", "Lima")]
    messages = [
        *[Message("system", "FirstRule"), Message("system", "SecondRule"), Message("assistant", "Greeting")],
        *[Message("user", "FirstWish"), Message("user", "SecondWish"), Message("system", "LateRule")],
        Message("assistant", "Remark", tool_calls=calls),
        *[Message("tool", f"Result{i}", tool_call_id=call.id) for i, call in enumerate(calls)],
        *[Message("user", "Thanks"), Message("system", "LastRule")],
    ]

    def check(model):
        text = model.format.render(Chat(messages, Toolset([TOOL]))).text
        return [
            word for word in [*(it.content for it in messages), "Oslo", "Lima", TOOL.description] if word not in text
        ]

    assert faults(check) == {}


def test_an_answer_as_the_template_writes_it_is_read_without_markers():
    tried = []

    def check(model):
        prompt, ids = completion(model, {"content": "Yes.", "reasoning_content": "Hm.", "thinking": "Hm."})
        if b"Yes." not in (written := model.tokenizer.spell(ids)):
            return False
        tried.append(choice := model.read(ids, prompt=prompt))
        return (choice.reasoning.strip(), choice.content.strip()) != ("Hm." * (b"Hm." in written), "Yes.")

    # That one writes a last turn as the start of a thought, for the model to go on with.
    assert [*faults(check)] == ["NVIDIA-Nemotron-Nano-v2"]
    assert len(tried) >= 130


def test_a_call_as_the_template_writes_it_is_read_back():
    call = {"id": "abcdefghi", "type": "function", "function": {"name": TOOL.name, "arguments": ARGUMENTS}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "name": TOOL.name, "content": "Sunny"}
    tools, tried = [{"type": "function", "function": TOOL.signature()}], []

    def check(model):
        prompt, ids = completion(
            model, {"content": "", "reasoning_content": "Hm.", "tool_calls": [call]}, result, tools=tools
        )
        if b"Paulo" not in model.tokenizer.spell(ids):
            return False
        tried.append(choice := model.read(ids, Toolset([TOOL]), prompt))
        read = [(call.name, json.loads(call.arguments)) for call in choice.calls]
        return (choice.content.strip(), read) != ("", [(TOOL.name, ARGUMENTS)])

    # That one puts a call in a turn of its own, after the token that ends turns.
    assert [*faults(check)] == ["GigaChat3-10B-A1.8B"]
    assert len(tried) >= 100


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_every_effort_is_taken(effort):
    assert (
        faults(lambda model: USER.content not in model.format.render(Chat([USER], reasoning_effort=effort)).text) == {}
    )
