import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.text.formats.parsing import ReasoningSplitter
from tokenway.gateway.text.formats.syntax import ReasoningFormat

opens_reasoning = ReasoningFormat().opened_by

FRAGMENTS = ["<think>", "</think>", "<", "</", "<thi", "think>", " ", "\n", "a", "é b"]


def split(pieces, opened=False):
    splitter = ReasoningSplitter(opened)
    reasoning, content = zip(*map(splitter.feed, pieces), splitter.flush(), strict=True)
    return "".join(reasoning), "".join(content)


def split_whole(text, opened):
    start = re.match(r"\s*(<think>\s*)" + "?" * opened, text)
    if not start:
        return "", re.sub(r"^\s*</think>\s*", "", text)
    reasoning, closed, content = text[start.end() :].partition("</think>")
    return reasoning.rstrip() if closed else reasoning, content.lstrip()


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>\n1 < 2\n</think>\n\nYes. ", False, ("1 < 2", "Yes. ")),
        ("hm\n</think>\nYes", True, ("hm", "Yes")),
        ("<think>hm</think>Yes", True, ("hm", "Yes")),
        ("<think>\n\n</think>\n\nYes", False, ("", "Yes")),
        ("  Yes <think>no</think>", False, ("", "  Yes <think>no</think>")),
        ("<think>a</think>b<think>c</think>", False, ("a", "b<think>c</think>")),
        ("<think>cut short </thi", False, ("cut short </thi", "")),
        (" <thi", False, ("", " <thi")),
        ("</think>\n\nYes", False, ("", "Yes")),
    ],
)
def test_a_block_counts_only_at_the_start(text, opened, expected):
    assert split([text], opened) == split(text, opened) == expected


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.booleans(), st.sets(st.integers(0, 60)))
def test_any_cutting_gives_what_the_whole_text_says(fragments, opened, cuts):
    text, cuts = "".join(fragments), sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert split(pieces, opened) == split([text], opened) == split_whole(text, opened)


def test_text_and_state_follow_the_stream_without_delay():
    splitter = ReasoningSplitter(opened=False)
    steps = [
        (splitter.feed(piece), splitter.thinking, splitter.answering)
        for piece in ["\n", "<think>", "a b ", "</think", ">", "\nc "]
    ]
    assert steps == [
        (("", ""), False, False),
        (("", ""), True, False),
        (("a b", ""), True, False),
        (("", ""), True, False),
        (("", ""), False, True),
        (("", "c "), False, True),
    ]


def test_an_answer_without_a_block_closes_at_its_first_character():
    splitter = ReasoningSplitter(opened=False)
    assert splitter.feed(" {") == ("", " {")
    assert splitter.answering


def test_only_an_open_tag_at_the_end_of_the_prompt_opens_a_block():
    assert opens_reasoning("<|im_start|>assistant\n<think>\n")
    assert not opens_reasoning("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert not opens_reasoning("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n")
