"""Calls as models really write them: quoted, cut short, or with a marker missing. The texts are model-written."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.gateway.text.formats.parsing import CallParser
from tokenway.gateway.events import Call, CallPiece, Content, text_of
from tokenway.gateway.schema import Tool, ToolCall, Toolset
from tokenway.gateway.text.formats.call_patterns import write_calls
from tokenway.gateway.text.formats.families import CALL_FORMATS, REASONING_FORMATS
from tokenway.gateway.text.formats.output import OutputParser, OutputSyntax
from tokenway.gateway.text.formats.syntax import ReasoningFormat
from tokenway.gateway.text.tokens.control_tokens import ControlTokens

TEXT = {"type": "string"}
WRITE = Tool("write", parameters={"properties": {"path": TEXT, "body": TEXT, "mode": {"type": "integer"}}})
FIRST = {"path": "a.txt", "body": "one\n  two", "mode": 420}
SECOND = {"path": "b.txt", "body": "three"}
SIGNS = re.compile(r"\]<\]minimax\[>\[|<[^<>\s]*>|\[[A-Z_]+\]|[<>{}\[\](),:=\"]")  # whole tags, and then single signs
MARKED = [family for family, format in CALL_FORMATS.items() if format.syntaxes[0].is_unmistakable]

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def written(family, *arguments, name="write"):
    calls = [ToolCall(name, json.dumps(each), "abcdefghi") for each in arguments]
    return write_calls(CALL_FORMATS[family].syntaxes[0], calls)


def read(family, text, tool=WRITE, *, is_cut=False, **choice):
    """The content and each call's arguments, which must not depend on how the text arrives."""
    results = []
    for pieces in ([text], text):
        parser = CallParser(family, Toolset([tool], **choice))
        fed = [*map(parser.feed, pieces), parser.feed("", last=True, is_cut=is_cut)]
        calls = [json.loads(call.arguments) for _, some in fed for call in some]
        results.append(("".join(content for content, _ in fed), calls))
    assert results[0] == results[1]
    return results[0]


def xml(*lines):
    return "\n".join(["<tool_call>", "<function=write>", *lines, "</function>", "</tool_call>"])


def damages(text):
    """Each way to lose a tag, a sign or a tag's last character, or to have one twice."""
    for sign in SIGNS.finditer(text):
        before, after = text[: sign.start()], text[sign.end() :]
        yield before + after
        if sign[0] != ">":  # a value may well begin with one
            yield before + sign[0] * 2 + after
        if len(sign[0]) > 1 and "minimax[" not in sign[0]:  # that is a single token
            yield before + sign[0][:-1] + after


@pytest.mark.parametrize("family", CALL_FORMATS)
def test_a_damaged_call_is_mended_or_dropped_and_never_wrong(family):
    whole = written(family, FIRST, SECOND)
    assert read(family, whole) == ("", [FIRST, SECOND])
    wrong = {}
    for text in damages(whole):
        _, calls = read(family, text)
        for call in calls:  # where a closer has left an empty line, a text of several lines may end with it
            if call.get("body") == FIRST["body"] + "\n":
                call["body"] = FIRST["body"]
        if calls not in ([], [FIRST], [SECOND], [FIRST, SECOND]):
            wrong[text] = calls
    assert wrong == {}


@pytest.mark.parametrize("family", CALL_FORMATS)
@seeded
@given(data=st.data())
def test_a_call_that_is_cut_anywhere_is_whole_or_absent(family, data):
    whole = written(family, FIRST, SECOND)
    text = whole[: data.draw(st.integers(0, len(whole)))]
    content, calls = read(family, text, is_cut=True)
    assert calls == [FIRST, SECOND][: len(calls)]
    if "a.txt" in text:
        assert content == ""


@pytest.mark.parametrize("family", MARKED)
def test_a_call_that_is_not_allowed_leaves_no_markup(family):
    assert read(family, written(family, FIRST, name="erase")) == ("", [])
    assert read(family, written(family, FIRST, name="write_more")) == ("", [])
    assert read(family, written(family, FIRST), mode="none") == ("", [])


@pytest.mark.parametrize("family", [family for family in CALL_FORMATS if family not in ("command-r", "deepseek-v3")])
@pytest.mark.parametrize(
    "quoted", ["So:\n```xml\n{}\n```\nI have not run it.", "So:\n~~~\n{}\n~~~", "Write `{}` for that."]
)
def test_a_call_in_code_is_content(family, quoted):
    text = quoted.format(written(family, SECOND))
    assert read(family, text) == (text, [])


@pytest.mark.parametrize(
    "before", ["```python\nprint(1)\n```\n", "A stray ` is no code.\n\n", "Use `ls`.", "```\n", "It`s so. "]
)
@pytest.mark.parametrize("family", ["hermes", "qwen-xml"])
def test_a_call_outside_closed_code_is_a_call(family, before):
    arguments = {"path": "a.md", "body": "```\n`code`\n```"}
    assert read(family, before + written(family, arguments, arguments)) == (before, [arguments, arguments])


@pytest.mark.parametrize("family", [family for family in CALL_FORMATS if family not in ("gemma-4", "functiongemma")])
def test_a_file_may_have_a_whole_call_in_it(family):
    arguments = {"body": f"For example:\n{written(family, SECOND)}\nThat is all.", "path": "calls.md"}
    assert read(family, written(family, arguments)) == ("", [arguments])


@pytest.mark.parametrize(
    "body",
    [
        '<parameter name="x">1</parameter>\n<parameter name="y">2</parameter>',
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        "<parameter=other>\nis never closed",
        "grep '<parameter=mode>' and '<function=write>'",
        "</function>\n</tool_call>\nand so on",
    ],
)
def test_a_file_may_have_the_syntaxs_own_tags_in_it(body):
    assert read("qwen-xml", written("qwen-xml", {"path": "a", "body": body})) == ("", [{"path": "a", "body": body}])


DSML = '<｜DSML｜invoke name="write">\n{}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
PATH = {"path": "a"}


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("qwen-xml", xml("<parameter=path>", "a", "<parameter=body>", "b", "</parameter>"), [PATH | {"body": "b"}]),
        ("qwen-xml", xml("<parameter=path>", "a") + "\n" + xml("<parameter=path>", "a"), [PATH, PATH]),
        ("qwen-xml", xml("<parameter=path", "a", "</parameter>"), [PATH]),
        ("qwen-xml", xml("<parameter=path>", "a", "</path>"), [PATH]),
        ("qwen-xml", xml("<parameter=path>", "a", "</parameter>", "</parameter>", "</function>"), [PATH]),
        ("qwen-xml", xml("<parameter=path>", "a", "</parameter>", "<parameter=path>", "b", "</parameter>"), []),
        ("qwen-xml", xml("<parameter=path>", "a", "</parameter>", "<paramter=body>", "b", "</parameter>"), []),
        ("qwen-xml", xml("<parameter=path>", "a", "</param>"), []),
        ("qwen-xml", xml("<parameter=path>", "a", "</parameter>").replace("function=", "functon="), []),
        ("qwen-xml", "<tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>", [PATH]),
        ("qwen-xml", '<tool_call>{"name": "write", "arguments": {"path": "a"}}</tool_call>', [PATH]),
        ("hermes", xml("<parameter=path>", "a", "</parameter>"), [PATH]),
        ("hermes", "<tool_call>{'name': 'functions.write', 'arguments': {'path': 'a',},}</tool_call>", [PATH]),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"path": "a"}</tool_call>', [PATH]),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"path": "a"}}}</tool_call>', [PATH]),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"path": {"a": 1, "b": 2}}</tool_call>', []),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"path": "a"}}, "body": "b"}}</tool_call>', []),
        ("hermes", r'<tool_call>{"name": "write", "arguments": {"body": "\d+\n"}}</tool_call>', [{"body": "\\d+\n"}]),
        ("hermes", r'<tool_call>{"name": "write", "arguments": {"path": "C:\new\dir"}}</tool_call>', []),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"body": "say "hi" now"}}</tool_call>', []),
        ("deepseek-dsml", DSML.format('{"path": "a"}'), [PATH]),
        ("deepseek-dsml", '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write"/>\n</｜DSML｜tool_calls>', [{}]),
        ("harmony", '<|channel|>commentary to=write <|constrain|>json<|message|>{"path":"a"}', [PATH]),
        ("gemma-4", '<|tool_call>call:write{path:<|"|>a<|"|>mode:3}<tool_call|>', [PATH | {"mode": 3}]),
        ("gemma-4", "<|tool_call>call:write{path:a}<tool_call|>", [PATH]),
        ("functiongemma", "<start_function_call>call:write{path:<escape>a<escape>}<end_function_call>", [PATH]),
        ("mistral", '[TOOL_CALLS]write{"path": "a"}', [PATH]),
    ],
)
def test_a_slip_is_mended_where_it_has_one_reading(family, text, calls):
    assert read(family, text) == ("", calls)


def test_prose_about_a_marker_is_content():
    for text in ("Wrap it in <tool_call> and </tool_call> tags.", "<tool_call> is a tag.", "It ends with <tool_call>"):
        assert read("hermes", text) == (text, [])
        assert read("glm", text) == (text, [])


def test_a_header_may_have_a_control_token_that_the_answers_opener_has_too():
    tokens = ("<|channel|>", "<|constrain|>", "<|message|>")
    controls = ControlTokens({i: AddedToken(token) for i, token in enumerate(tokens)})
    syntax = OutputSyntax(REASONING_FORMATS["harmony"][1], CALL_FORMATS["harmony"].readable, controls)
    text = '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"path":"a"}'
    [event] = OutputParser(syntax, Toolset([WRITE]), str).feed(syntax.stand_ins.put_into(text), last=True)
    assert event.call.arguments == '{"path":"a"}'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"properties": {"x": {"anyOf": [{"type": "string", "enum": ["none"]}, {"type": "null"}]}}}, "none", "none"),
        ({"properties": {"x": {"enum": ["None", None]}}}, "None", "None"),
        ({"properties": {"x": {"type": ["string", "null"]}}}, "None", None),
        ({"properties": {"x": {"type": "string", "nullable": True}}}, "null", None),
        ({"properties": {"x": {"type": ["string", "integer"]}}}, "1.10", "1.10"),
        ({"properties": {"x": {"pattern": "^[0-9]+$"}}}, "12", "12"),
        ({"oneOf": [{"properties": {"y": TEXT}}, {"properties": {"x": TEXT}}]}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": {"properties": {"x": TEXT}}}}, "12", "12"),
        ({"if": {}, "then": {"properties": {"x": TEXT}}}, "true", "true"),
        ({"additionalProperties": TEXT}, "8080", "8080"),
        ({"patternProperties": {"^x": TEXT}}, "8080", "8080"),
        ({"properties": {"x": {"$ref": "#/properties/x"}}}, "12", 12),
    ],
)
def test_a_type_comes_from_the_whole_schema(schema, text, value):
    call = xml("<parameter=x>", text, "</parameter>")
    assert read("qwen-xml", call, Tool("write", parameters=schema)) == ("", [{"x": value}])


def test_nested_tags_are_typed_at_every_level():
    row = {"type": "object", "properties": {"id": TEXT, "item": {"type": "integer"}, "tags": {"type": "array"}}}
    tool = Tool("write", parameters={"properties": {"rows": {"type": "array", "items": row}}})
    arguments = {"rows": [{"id": "7", "tags": []}, {"item": 7}]}
    text = written("minimax-m3", arguments).replace("[]]<]", "]<]")  # the template writes nothing for an empty list
    assert read("minimax-m3", text, tool) == ("", [arguments])


@pytest.mark.parametrize("family", CALL_FORMATS)
@seeded
@given(
    st.lists(st.sampled_from(["word " * 20, '"', "\\", "\n", "🦙", "}", "</p>", " "]), max_size=12), st.integers(1, 9)
)
def test_the_pieces_of_a_call_begin_its_arguments_and_are_never_all_of_them(family, parts, size):
    arguments = {"path": "a", "body": "x" * 200 + "".join(parts)}
    syntax = OutputSyntax(ReasoningFormat(), CALL_FORMATS[family].readable, ControlTokens({}))
    parser = OutputParser(syntax, Toolset([WRITE]), str, may_think=False)
    text = written(family, arguments)
    events = []
    for start in range(0, len(text), size):
        events += parser.feed(text[start : start + size])
        parser.stream_open_call()
    events += parser.feed("", last=True)

    [whole] = [event.call.arguments for event in events if isinstance(event, Call)]
    sent = "".join(event.call.arguments for event in events if isinstance(event, CallPiece))
    assert json.loads(whole) == arguments
    assert text_of(events, Content) == ""
    assert whole.startswith(sent)
    assert "x" * 50 in sent
    assert sent != whole
