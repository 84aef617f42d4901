import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.text.parsing import CallParser
from tokenway.backends import Constraint
from tokenway.gateway.schema import Message, Tool, ToolCall, Toolset
from tokenway.gateway.text.constraints.checks import check_constraint, conforms
from tokenway.gateway.text.constraints.grammars import Grammar
from tokenway.gateway.text.formats.tool_formats import TOOL_FORMATS
from tokenway.gateway.text.formats.tool_prompts import describe_tools, forced_call_schema

TOOLS = [Tool("f"), Tool("g")]
ARGUMENTS = r'{"a" :1.50, "b": ["}\"</tool_call>[TOOL_CALLS]\\", "é", true, null]}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"parameters": {}, "name": "g"}'
CALL_F, CALL_G = ("f", ARGUMENTS), ("g", "{}")
FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<tool", "[TOOL"],
    *[*'[]{}",;\\ \nf§', '{"name": "f", "arguments": ', '{"name": "other"}'],
]

seeded = settings(derandomize=True, deadline=None, max_examples=300)
families = st.sampled_from(list(TOOL_FORMATS))
modes = st.sampled_from(["auto", "required"])


def parse(family, pieces, **choice):
    parser = CallParser(TOOL_FORMATS[family], Toolset(TOOLS, **choice))
    contents, calls = zip(*map(parser.feed, pieces), parser.flush(), strict=True)
    return "".join(contents), [(call.name, call.arguments) for some in calls for call in some]


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", f"\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", [CALL_F, CALL_G]),
        ("hermes", f"1 <2 <<tool_call>{F}</tool_call> Done.", "1 <2 < Done.", [CALL_F]),
        ("hermes", f"<tool_call>{F}", "", [CALL_F]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", [CALL_G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", [CALL_G]),
        ("hermes", f'<tool_call>{{"name": "f"<tool_call>{G}</tool_call>', '<tool_call>{"name": "f"', [CALL_G]),
        ("llama3", F, "", [CALL_F]),
        ("llama3", f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        ("llama3", f"Let me see.<|python_tag|>{G}", "Let me see.", [CALL_G]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("mistral", '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abcdefghi"}]', "", [CALL_G]),
        ("mistral", f"[1] Sure[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", "[1] Sure", [CALL_F, CALL_G]),
        ("mistral", "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", "", [CALL_G]),
    ],
)
def test_each_familys_calls_are_read_with_the_models_own_arguments(family, text, content, calls):
    assert parse(family, [text]) == parse(family, text) == (content, calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": }}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "cut sh'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}"),
        ("hermes", F),
        ("hermes", " \n"),
        ("llama3", f"For example {F}"),
        ("llama3", '<|python_tag|>search.call(query="x")'),
        ("mistral", "[TOOL_CALLS]other[ARGS]{}"),
        ("mistral", "[TOOL_CALLS]f[ARGS]{1}"),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_not_a_call_of_a_known_function_is_content(family, text):
    assert parse(family, [text]) == parse(family, text) == (text, [])


@seeded
@given(
    families, modes, st.booleans(), st.lists(st.sampled_from([*FRAGMENTS, *[F, G] * 4])), st.sets(st.integers(0, 300))
)
def test_any_cutting_gives_the_same_as_the_whole_text(family, mode, parallel, fragments, cuts):
    text, cuts = TOOL_FORMATS[family].opener * (mode == "auto") + "".join(fragments), sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = parse(family, [text], mode=mode, parallel=parallel)
    assert parse(family, pieces, mode=mode, parallel=parallel) == whole
    assert parse(family, text, mode=mode, parallel=parallel) == whole


@seeded
@given(families, modes, st.lists(st.sampled_from([*FRAGMENTS, G])))
def test_nothing_is_lost_but_the_syntax_of_calls(family, mode, fragments):
    text = "".join(fragments)
    content, calls = parse(family, fragments, mode=mode)
    if calls:
        assert (content + "".join(arguments for _, arguments in calls)).count("§") == text.count("§")
        assert content.count(G) + calls.count(CALL_G) == text.count(G)
    else:
        assert content == text


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_plain_content_is_not_delayed(family):
    parser = CallParser(TOOL_FORMATS[family], Toolset(TOOLS))
    pieces = ['{"answer', '": ', "1}", " ", "a <b", " [1]", "\n"]
    assert [parser.feed(piece)[0] for piece in pieces] == pieces


def test_one_call_ends_the_reply_when_calls_may_not_be_parallel():
    parser = CallParser(TOOL_FORMATS["hermes"], Toolset(TOOLS, parallel=False))
    parser.feed(f"<tool_call>{F[:-1]}")
    assert not parser.done
    content, [call] = parser.feed(f"}}</tool_call><tool_call>{G}")
    assert (content, call.name, call.id[:5], parser.done) == ("", "f", "call_", True)
    assert parser.flush() == ("", [])


def test_no_call_is_read_when_the_client_allows_none():
    assert parse("llama3", [F], mode="none") == (F, [])


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_forced_calls_are_read_whatever_the_family(family):
    assert parse(family, f"[ {F} ,\n{G}\n]", mode="required") == ("", [CALL_F, CALL_G])
    assert parse(family, F, mode="required", only="f") == ("", [CALL_F])
    assert parse(family, f"[{G}, {F[:30]}", mode="required") == (F[:30], [CALL_G])


def allows(toolset, reply):
    constraint = Constraint("json_schema", json.dumps(forced_call_schema(toolset)))
    check_constraint(constraint, "tools")
    allowed = Grammar("json_schema", constraint.source).accepts(json.dumps(reply))
    assert not allowed or conforms(constraint, json.dumps(reply))
    return allowed


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def test_the_forced_form_has_as_many_calls_as_the_client_allows():
    assert allows(Toolset(TOOLS, "required"), [call("f"), call("g")])
    assert not allows(Toolset(TOOLS, "required"), [])
    assert allows(Toolset(TOOLS, "required", parallel=False), call("g"))
    assert not allows(Toolset(TOOLS, "required", parallel=False), [call("g")])
    assert allows(Toolset(TOOLS, "required", only="f"), call("f"))
    assert not allows(Toolset(TOOLS, "required", only="f"), call("g"))
    assert not allows(Toolset(TOOLS, "required", only="f"), {"arguments": {}, "name": "f"})


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}, {"properties": {"a": {}}}])
def test_a_forced_call_invents_no_arguments(parameters):
    toolset = Toolset([Tool("f", parameters=parameters)], "required", only="f")
    assert allows(toolset, call("f"))
    assert not allows(toolset, call("f", invented=1))


def test_each_tools_references_keep_their_meaning():
    tree = {
        "$id": "urn:tree",
        "properties": {"leaf": {"$ref": "#/$defs/T"}, "next": {"$ref": "#"}, "default": {"$ref": "#t"}},
        "$defs": {"T": {"$anchor": "t", "type": "integer"}},
    }
    older = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"leaf": {"items": [{"$ref": "#/definitions/T"}]}, "data": {"const": {"$ref": "#"}}},
        "definitions": {"T": {"type": "string"}},
    }
    toolset = Toolset([Tool("tree", parameters=tree), Tool("older", parameters=older)], "required")
    assert allows(toolset, [call("tree", leaf=1, next={"leaf": 2}, default=3), call("older", leaf=["a"])])
    assert allows(toolset, [call("older", data={"$ref": "#"})])
    assert not allows(toolset, [call("tree", next={"leaf": "a"})])
    assert not allows(toolset, [call("older", leaf=[1])])
    assert tree["properties"]["next"] == {"$ref": "#"}


def test_tools_and_their_history_become_plain_turns():
    history = [
        Message("system", "Be brief."),
        Message("user", "Go"),
        Message("assistant", "On it.", tool_calls=[ToolCall(*CALL_F, "1"), ToolCall(*CALL_G, "2")]),
        Message("tool", "one", tool_call_id="1"),
        Message("tool", "two", tool_call_id="2"),
        Message("user", "And?"),
    ]
    system, user, assistant, results = describe_tools(history, Toolset([Tool("f", "Finds é", {"type": "object"})]))
    assert system.content.startswith("Be brief.\n\n")
    assert '{"name": "f", "description": "Finds é", "parameters": {"type": "object"}}' in system.content
    assert user == history[1]
    assert not assistant.tool_calls
    assert parse("hermes", [assistant.content]) == ("On it.\n", [CALL_F, CALL_G])
    assert results == Message(
        "user", "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>\n\nAnd?"
    )
    assert describe_tools(history, None) == [history[0], user, assistant, results]
    assert [turn.role for turn in describe_tools([user], Toolset(TOOLS))] == ["system", "user"]
