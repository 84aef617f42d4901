"""Every template that llama.cpp and TRL collect. What each should give comes from transformers' own renderer."""

import json
import re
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


def test_results_follow_the_order_of_their_calls_whatever_order_they_came_in():
    calls = [ToolCall(TOOL.name, json.dumps({"city": city}), f"id_{city}") for city in ("Oslo", "Lima", "Kiev")]
    results = [Message("tool", f"Result{i}", tool_call_id=call.id) for i, call in enumerate(calls)]

    def prompt(model, *later):
        return model.format.render(Chat([USER, Message("assistant", tool_calls=calls), *later], Toolset([TOOL]))).text

    assert faults(lambda model: prompt(model, *results[::-1]) != prompt(model, *results)) == {}


def test_a_result_has_the_id_that_the_template_gives_its_call():
    def turn(call_id):
        call = ToolCall(TOOL.name, json.dumps(ARGUMENTS), call_id)
        return Message("assistant", tool_calls=[call]), Message("tool", "Sunny", tool_call_id=call_id)

    def check(model):
        text = model.format.render(Chat([USER, *turn("call_a"), *turn("call_b")], Toolset([TOOL]))).text
        ids = re.findall(r"functions\.get_weather:\d+|call_[ab]\b", text.partition(USER.content)[2])
        return model.format.call_name == "kimi-k2" and (len(ids) != 4 or ids[::2] != ids[1::2]) and ids

    assert faults(check) == {}


@pytest.mark.parametrize(
    "name", ["mistralai-Ministral-3-14B-Reasoning-2512", "olmo3_think", "HuggingFaceTB-SmolLM3-3B", "Qwen3.5-4B"]
)
def test_reasoning_beside_a_call_is_shown_between_the_models_own_markers(name):
    call = ToolCall(TOOL.name, json.dumps(ARGUMENTS), "abcdefghi")
    turns = [Message("assistant", reasoning="MyPlan", tool_calls=[call]), Message("tool", "Sun", tool_call_id=call.id)]
    format = speaker(name).format
    before, _, after = format.render(Chat([USER, *turns], Toolset([TOOL]))).text.partition("MyPlan")
    assert before.rstrip().endswith(format.reasoning.opener.strip())
    assert after.lstrip().startswith(format.reasoning.closer.strip())


def test_a_prefill_may_end_inside_the_thought():
    def check(model):
        opener = model.format.reasoning.opener
        prefills = Message("assistant", reasoning="So 3 times"), Message("assistant", opener + "So 3 times")
        texts = {model.format.render(Chat([USER, it], continue_final_message=True)).text for it in prefills}
        before = texts.pop().removesuffix("So 3 times")
        return texts or not model.format.reasoning.opened_by(before)

    assert faults(check) == {}


def record(**properties):
    return {"type": "object", "properties": properties}


MCP_SCHEMAS = [
    None,
    {"type": "object"},
    record(outer={}),
    record(outer=True),
    record(outer={"type": ["string", "null"]}),
    record(outer={"type": "array"}),
    record(outer={"type": "array", "items": [{"type": "string"}]}),
    record(outer={"type": "integer", "enum": [1, 2], "default": 1}),
    record(outer={"anyOf": [{"type": "string", "enum": ["inner"]}, {"type": "null"}], "default": None}),
    record(outer={"oneOf": [{"const": "inner"}, {"type": "integer"}], "default": 3}),
    record(outer={"$ref": "#/$defs/A"}) | {"$defs": {"A": record(inner={"$ref": "#/$defs/A"})}},
    record(outer={"type": "string"}, items={"type": "string"}, type={"type": "string"}),
    {"type": "object", "oneOf": [record(outer={"type": "string"}), record(inner={"type": "string"})]},
]


def test_the_model_is_told_of_every_argument_in_schemas_as_mcp_servers_have_them():
    def check(model):
        missing = set()
        for schema in MCP_SCHEMAS:
            text = model.format.render(Chat([USER], Toolset([Tool("fun_x", None, schema)]))).text
            missing |= {word for word in ("outer", "inner") if word in json.dumps(schema) and word not in text}
        return missing

    # That one shows nothing but the names and types of the first level.
    assert faults(check) == {"ByteDance-Seed-OSS": {"inner"}}
