import pytest

from tokenway.gateway.schema import Message, ToolCall
from tokenway.gateway.text.formats.pairing import NO_RESULT, pair_results


def conversation(outline):
    """`>ab` is a turn that calls with the ids a and b, `a1` a result "1" for the id a, and `u` a user's message."""
    messages = []
    for word in outline.split():
        if word.startswith(">"):
            messages.append(Message("assistant", tool_calls=[ToolCall("f", "{}", call_id) for call_id in word[1:]]))
        else:
            messages.append(Message("user", "u") if word == "u" else Message("tool", word[1:], tool_call_id=word[0]))
    return messages


@pytest.mark.parametrize(
    ("outline", "contents", "is_adjusted"),
    [
        (">abc c3 a1 b2", ["", "1", "2", "3"], False),
        (">ab b2 a1 >ab b4 a3", ["", "1", "2", "", "3", "4"], False),
        (">aa a1 a2", ["", "1", "2"], False),
        (">ab x1 y2", ["", "1", "2"], False),
        (">ab b2 x1", ["", "1", "2"], False),
        (">ab a1", ["", "1"], False),
        ("x1 u >a a2 y3", ["1", "u", "", "2", "3"], False),
        (">ab b2", ["", NO_RESULT, "2"], True),
        (">ab b2 u a1", ["", "1", "2", "u"], True),
        (">a >b b2 a1", ["", "1", "", "2"], True),
        (">ab a1 a2 b3", ["", "1\n\n2", "3"], True),
    ],
)
def test_each_result_comes_in_the_place_of_its_call(outline, contents, is_adjusted):
    paired, has_changed = pair_results(conversation(outline))
    assert [message.content for message in paired] == contents
    assert has_changed == is_adjusted
