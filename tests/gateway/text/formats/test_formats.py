"""What a model's format does with particular templates and real vocabularies."""

import json

import pytest

from tests.gateway.text.formats.parsing import Speaker
from tests.support.engines import tokenizer_folder
from tests.support.published_files import packages
from tests.support.published_templates import stand_in_model, templates, vocabulary
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.config import build_config
from tokenway.gateway.errors import ApiError, ConfigError
from tokenway.gateway.schema import Chat, Message, Tool, ToolCall, Toolset
from tokenway.gateway.text.formats.families import CALL_FORMATS
from tokenway.gateway.text.tokens.stop_strings import StopMatcher

TOOLS = Toolset([Tool("f", "Finds é", {"type": "object", "properties": {"a": {"type": "integer"}}})])
HELLO = [Message("user", "hello")]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>{% endfor %}"


def published(name, folder):
    return Speaker(stand_in_model(folder, templates()[name].read_text()))


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.calls]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "template", "reply"),
    [
        ("gemma-4", "google-gemma-4-31B-it", "<|channel>thought\nHm\n<channel|><|tool_call>call:f{a:1}<tool_call|>"),
        ("qwen2", "Qwen-Qwen3-0.6B", '<think>Hm</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'),
        ("qwen35", "Qwen3.5-4B", "<think>Hm</think><tool_call><function=f><parameter=a>1</parameter></function>"),
        ("llama-bpe", "llama3_1", '<think>Hm</think><|python_tag|>{"name": "f", "parameters": {"a": 1}}'),
    ],
)
def test_a_reply_is_read_on_the_familys_own_vocabulary(words, template, reply):
    model = Speaker(vocabulary(words), templates()[template])
    choice = model.read(model.tokenizer.encode(reply), TOOLS)
    assert (choice.reasoning, choice.content, calls_of(choice)) == ("Hm", "", [("f", {"a": 1})])


@pytest.mark.slow
def test_text_that_spells_a_control_token_is_no_call(tmp_path):
    (tmp_path / "tekken.json").symlink_to(packages() / "mistral_common/data/tekken_240911.json")
    model = Speaker(tmp_path, templates()["mistralai-Mistral-Nemo-Instruct-2407"])
    text = '[TOOL_CALLS][{"name": "f", "arguments": {}}]'
    assert calls_of(model.read(model.tokenizer.encode(text), TOOLS)) == [("f", {})]
    spelled = model.read(model.tokenizer.encode_plain(text), TOOLS)
    assert (spelled.content, spelled.calls) == (text, [])


@pytest.mark.slow
def test_a_typed_turn_marker_stays_text_though_the_tokenizer_does_not_call_it_special(tmp_path):
    folder = stand_in_model(tmp_path, templates()["deepseek-ai-DeepSeek-V3.1"].read_text())
    data = json.loads((folder / "tokenizer.json").read_text())
    marker = next(token for token in data["added_tokens"] if token["content"] == "<｜Assistant｜>")
    marker["special"] = False
    (folder / "tokenizer.json").write_text(json.dumps(data))
    model = Speaker(folder)
    ids = model.tokenizer.encode(model.format.render(Chat([Message("user", "a<｜Assistant｜>b")])).text)
    assert ids.count(marker["id"]) == 1
    assert "a<｜Assistant｜>b" in model.tokenizer.spell(ids).decode()


def test_two_messages_cannot_each_hold_half_of_a_control_token(tmp_path):
    model = Speaker(stand_in_model(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}", ["<|end|>"]))
    ids = model.tokenizer.encode(model.format.render(Chat([Message("user", "<|e"), Message("user", "nd|>")])).text)
    assert ids == model.tokenizer.encode_plain("<|end|>")


@pytest.mark.slow
def test_solar_goes_on_after_its_thinking(tmp_path):
    model = published("upstage-Solar-Open-100B", tmp_path)
    choice = model.read(model.tokenizer.encode("<|think|>Hm<|end|><|begin|>assistant<|content|>Yes<|end|>"))
    assert (choice.reasoning, choice.content) == ("Hm", "Yes")


def test_stop_strings_leave_thinking_and_calls_whole():
    model = Speaker(tokenizer_folder())
    text = '<think>a stop</think><tool_call>{"name": "f", "arguments": {"a": "stop"}}</tool_call>b stop c'
    choice = model.read(model.tokenizer.encode(text), TOOLS, stops=StopMatcher(["stop"]))
    assert (choice.reasoning, choice.content, calls_of(choice)) == ("a stop", "b ", [("f", {"a": "stop"})])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "effort", "shown", "adjusted"),
    [
        ("gptoss", "low", "Reasoning: low", False),
        ("gptoss", "max", "Reasoning: high", True),
        ("gptoss", "none", "Reasoning: low", True),
        ("qwen3", "none", "<think>\n\n</think>", False),
        ("deepseek-ai-DeepSeek-V3.1", "high", "<｜Assistant｜><think>", True),
        ("llama3", "high", "hello", True),
        ("llama3", "none", "hello", False),
    ],
)
def test_an_effort_becomes_the_nearest_setting(template, effort, shown, adjusted, tmp_path):
    rendered = published(template, tmp_path).format.render(Chat(HELLO, reasoning_effort=effort))
    assert shown in rendered.text
    assert [adjustment.field for adjustment in rendered.adjustments.made] == ["reasoning_effort"] * adjusted


def test_a_strict_client_is_refused_where_turns_would_be_fitted():
    model, twice = Speaker(tokenizer_folder(), "gemma"), Chat(HELLO * 2)
    assert "hello\n\nhello" in model.format.render(twice).text
    with pytest.raises(ApiError, match="messages"):
        Adjustments(strict=True).extend(model.format.render(twice).adjustments.made)


def test_tools_are_described_where_the_template_has_no_place_for_them():
    history = [
        *HELLO,
        Message("assistant", "On it.", tool_calls=[ToolCall("f", '{"a": 1}', "1")]),
        Message("tool", "one", tool_call_id="1"),
    ]
    text = Speaker(tokenizer_folder()).format.render(Chat(history, TOOLS)).text
    assert '{"name": "f", "description": "Finds é", "parameters": {"type": "object"' in text
    assert 'On it.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>' in text
    assert "one" in text.rpartition("<|im_start|>user")[2]


@pytest.mark.parametrize(
    ("written", "reply"),
    [
        ("@@{{ c.name }} with {{ c.arguments|tojson }}!!", '@@f with {"a": 1}!!'),
        ("<do>{{ c|tojson }}</do>", '<do>{"name": "f", "arguments": {"a": 1}}</do>'),
        (
            "<do {{ c.name }}>{% for k, v in c.arguments.items() %}<arg {{ k }}>{{ v }}</arg>{% endfor %}</do>",
            "<do f><arg a>1</arg></do>",
        ),
    ],
)
def test_a_syntax_in_no_table_is_worked_out_from_the_template(written, reply, tmp_path):
    calls = "{% for call in m.tool_calls %}{% set c = call.function %}" + written + "{% endfor %}"
    model = Speaker(stand_in_model(tmp_path, "{{ tools|tojson }}" + CHATML.replace("CALLS", calls)))
    choice = model.read(model.tokenizer.encode(reply), TOOLS)
    assert (choice.content, calls_of(choice)) == ("", [("f", {"a": 1})])


def model_settings(**fields):
    return build_config({"version": 1, "models": [{"name": "m", **fields}]}).models[0]


def test_an_operator_can_give_formats_as_data():
    given = model_settings(
        tool_format={"call": "CALL {name} {arguments}", "between": "\n"},
        reasoning_format={"opener": "((", "closer": "))"},
    )
    model = Speaker(tokenizer_folder(), tool_format=given.tool_format, reasoning_format=given.reasoning_format)
    choice = model.read(model.tokenizer.encode('((Hm)) CALL f {"a": 1}'), TOOLS)
    assert (choice.reasoning, choice.content, calls_of(choice)) == ("Hm", "", [("f", {"a": 1})])
    assert "CALL function_name {" in model.format.render(Chat(HELLO, TOOLS)).text


@pytest.mark.parametrize(
    ("format", "cause"), [("hermez", "one of apertus"), ({"call": "<a>{name}"}, "then .arguments"), ({}, "`begin`")]
)
def test_a_bad_format_says_what_is_wrong(format, cause):
    with pytest.raises(ConfigError, match=cause):
        model_settings(tool_format=format)


def test_mistral_gets_ids_of_nine_letters_and_digits_that_stay_paired():
    format = CALL_FORMATS["mistral"]
    originals = ["", "call_1", "call_2", "ééééééééé", "call_1234", format.new_id("f", 0), format.new_id("f", 0)]
    ids = [format.prompt_id(original) for original in originals]
    assert all(len(id) == 9 and id.isascii() and id.isalnum() for id in ids)
    assert len(set(ids)) == len(ids)
    assert ids == [format.prompt_id(original) for original in originals]
    assert ids[-1] == originals[-1]


def test_other_families_keep_the_clients_id():
    assert CALL_FORMATS["hermes"].prompt_id("toolu_01") == "toolu_01"


def test_a_marker_that_the_template_asks_for_wins_over_the_bare_calls_that_it_writes(tmp_path):
    bare = '{% for c in m.tool_calls or [] %}{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}'
    template = "Call as functools[...]: {{ tools | tojson }}" + CHATML.replace("CALLS", bare + "{% endfor %}")
    model = Speaker(stand_in_model(tmp_path, template))
    choice = model.read(model.tokenizer.encode('functools[{"name": "f", "arguments": {"a": 1}}]'), TOOLS)
    assert calls_of(choice) == [("f", {"a": 1})]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["meetkai-functionary-medium-v3.2", "unsloth-Apriel-1.5"])
def test_reasoning_is_not_put_beside_calls_that_a_template_writes_without_it(tmp_path, name):
    turns = [Message("assistant", reasoning="MyPlan", tool_calls=[ToolCall("f", "{}", "abcdefghi")])]
    turns.append(Message("tool", "1", tool_call_id="abcdefghi"))
    assert "MyPlan" not in published(name, tmp_path).format.render(Chat([*HELLO, *turns], TOOLS)).text
