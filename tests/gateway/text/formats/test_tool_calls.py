import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.text.formats.parsing import CallParser
from tokenway.gateway.schema import Tool, ToolCall, Toolset
from tokenway.gateway.text.formats.call_patterns import write_calls
from tokenway.gateway.text.formats.families import CALL_FORMATS
from tokenway.gateway.text.formats.scanner import Scanner

TOOLS = [Tool("f"), Tool("g")]
ARGUMENTS = r'{"a" :1.50, "b": ["}\"</tool_call>[TOOL_CALLS]\\", "é", true, null]}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"parameters": {}, "name": "g"}'
CALL_F, CALL_G = ("f", ARGUMENTS), ("g", "{}")
FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<tool", "[TOOL"],
    *[*'[]{}",;\\ \nf§', '{"name": "f", "arguments": ', '{"name": "other"}'],
]

seeded = settings(derandomize=True, deadline=None, max_examples=300)
families = st.sampled_from(list(CALL_FORMATS))


def parse(family, pieces, tools=TOOLS, **choice):
    parser = CallParser(family, Toolset(tools, **choice))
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
        ("hermes", f'<tool_call>{{"name": "f"<tool_call>{G}</tool_call>', "", [CALL_G]),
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
        ("mistral", "[TOOL_CALLS]other[ARGS]{}"),
        ("mistral", "[TOOL_CALLS]f[ARGS]{1}"),
    ],
    ids=lambda value: value[:60],
)
def test_a_call_that_cannot_be_delivered_is_dropped(family, text):
    assert parse(family, [text]) == parse(family, text) == ("", [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", F),
        ("hermes", " \n"),
        ("llama3", f"For example {F}"),
        ("llama3", '{"name": "Alice", "age": 3}'),
        ("llama3", '<|python_tag|>search.call(query="x")'),
        ("functionary-3.2", "f is a letter"),
    ],
)
def test_what_is_not_a_call_is_content(family, text):
    assert parse(family, [text]) == parse(family, text) == (text, [])


@seeded
@given(families, st.booleans(), st.data(), st.sets(st.integers(0, 300)))
def test_any_cutting_gives_the_same_as_the_whole_text(family, parallel, data, cuts):
    whole = write_calls(CALL_FORMATS[family].syntaxes[0], [ToolCall("f", '{"a": "b"}', "abcdefghi")])
    parts = st.integers(0, len(whole)).flatmap(lambda cut: st.sampled_from([whole, whole[:cut], whole[cut:]]))
    text, cuts = "".join(data.draw(st.lists(parts | st.sampled_from([*FRAGMENTS, F])))), sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    at_once = parse(family, [text], parallel=parallel)
    assert parse(family, pieces, parallel=parallel) == parse(family, text, parallel=parallel) == at_once


@seeded
@given(families, st.lists(st.sampled_from([*FRAGMENTS, G])))
def test_nothing_is_lost_but_the_syntax_of_calls(family, fragments):
    text = "".join(fragments)
    content, calls = parse(family, fragments)
    parser = CallParser(family, Toolset(TOOLS))
    parser.feed(text, last=True)
    if parser.broken_calls:  # those are counted, and dropped
        assert len(content) < len(text)
    elif calls:
        assert (content + "".join(arguments for _, arguments in calls)).count("§") == text.count("§")
        assert content.count(G) + calls.count(CALL_G) == text.count(G)
    else:
        assert content == text


@pytest.mark.parametrize("family", ["hermes", "llama3", "mistral", "qwen-xml", "harmony", "pythonic"])
def test_plain_content_is_not_delayed(family):
    parser = CallParser(family, Toolset(TOOLS))
    pieces = ['{"answer', '": ', "1}", " ", "a <b", " [1]", "\n"]
    assert [parser.feed(piece)[0] for piece in pieces] == pieces


def test_one_call_ends_the_reply_when_calls_may_not_be_parallel():
    parser = CallParser("hermes", Toolset(TOOLS, parallel=False))
    parser.feed(f"<tool_call>{F[:-1]}")
    assert not parser.done
    content, [call] = parser.feed(f"}}</tool_call><tool_call>{G}")
    assert (content, call.name, call.id[:5], parser.done) == ("", "f", "call_", True)
    assert parser.flush() == ("", [])


def test_no_call_is_read_when_the_client_allows_none():
    assert parse("llama3", [F], mode="none") == (F, [])


TYPED = Tool(
    "edit",
    parameters={
        "properties": {
            "text": {"type": "string"},
            "count": {"$ref": "#/$defs/count"},
            "flags": {"type": "object"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "$defs": {"count": {"type": "integer"}},
    },
)
PIECES = ["12", "true", " ", "\n", '"', "'", "\\", "{", "]", ")", "é🦙", "</tool_call>", "</function>", "<", "```"]
arguments = st.fixed_dictionaries(
    {"text": st.lists(st.sampled_from(PIECES), max_size=6).map("".join)},
    optional={
        "count": st.integers(),
        "flags": st.sampled_from([{}, {"a": [1.5, None, True, "b"]}]),
        "note": st.sampled_from([None, "7"]),
    },
)


@pytest.mark.parametrize("family", CALL_FORMATS)
@settings(seeded, max_examples=40)
@given(st.lists(arguments, min_size=1, max_size=2), st.integers(1, 9))
def test_what_a_syntax_writes_it_reads_back_with_the_schemas_types(family, made, size):
    calls = [ToolCall("edit", json.dumps(each), "abcdefghi") for each in made]
    text = write_calls(CALL_FORMATS[family].syntaxes[0], calls)
    content, read = parse(family, [text[i : i + size] for i in range(0, len(text), size)], tools=[TYPED])
    assert (content, [json.loads(arguments) for _, arguments in read]) == ("", made)


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "EDIT", "arguments": {"text": "a\nb"}}</tool_call>', {"text": "a\nb"}),
        (
            "qwen-xml",
            "<function=Edit><parameter=text>a</parameter>b</parameter></function>",
            {"text": "a</parameter>b"},
        ),
        ("qwen-xml", "<function=edit><parameter=count>many</parameter></function>", {"count": "many"}),
        ("qwen-xml", "<function=edit><parameter=flags>{'a': True}</parameter></function>", {"flags": {"a": True}}),
        ("glm", "<tool_call>edit<arg_key>count</arg_key><arg_value>3</tool_call>", {"count": 3}),
    ],
)
def test_a_models_slips_are_forgiven(family, text, arguments):
    content, [(name, read)] = parse(family, text, tools=[TYPED])
    assert (content, name, json.loads(read)) == ("", "edit", arguments)


@pytest.mark.parametrize(("after", "calls"), [("", 1), (" But no.</think>Hello", 0), (" Or not.", 0)])
def test_a_call_in_thinking_counts_only_if_the_reply_ends_there(after, calls):
    parser = CallParser("hermes", Toolset(TOOLS), may_think=True)
    assert len(parser.feed(f"<think>I will.<tool_call>{G}</tool_call>{after}", last=True)[1]) == calls


@pytest.mark.parametrize("family", CALL_FORMATS)
@pytest.mark.parametrize("flood", ["opener", "header", " "])
def test_the_work_grows_no_faster_than_the_text(family, flood, monkeypatch):
    syntax, back, reread = CALL_FORMATS[family].syntaxes[0], Scanner.back, []
    monkeypatch.setattr(Scanner, "back", lambda it, mark: reread.append(len(it.since(mark))) or back(it, mark))
    header = write_calls(syntax, [ToolCall("f", '{"a": "§"}', "abcdefghi")]).partition("§")[0]
    unit = {"opener": syntax.opener or "{", "header": header}.get(flood, flood)

    def work(count):
        reread.clear()
        parse(family, [syntax.opener, *[unit] * count, "."])
        return sum(reread) + len(reread)

    assert work(400) <= 4.5 * work(100)
