"""Each shortcut on the path of a request gives what the long way does."""

import pytest
from tokenizers import AddedToken

from tests.backends.reference import tokenizer
from tokenway.backends import Score
from tokenway.gateway.dialects.chat.writer import ChatWriter
from tokenway.gateway.dialects.shared.writer import Envelope
from tokenway.gateway.events import Content, Entry
from tokenway.gateway.schema import Prompt
from tokenway.gateway.text.tokens.control_tokens import ControlTokens

AWKWARD = 'say ""\n%b 世'


@pytest.mark.parametrize(
    ("shape", "text"), [(None, AWKWARD), ("openai", AWKWARD), ("together", AWKWARD), ("openai", ""), ("together", "")]
)
def test_a_later_chunk_of_text_is_written_as_the_first_one_is(shape, text):
    envelope = Envelope("id", 'a ""%b model', 1, [Prompt([1])], tokenizer().labels)
    writer = ChatWriter(envelope, logprobs=shape, echo=False, token_ids=False, include_usage=False)
    for index in (0, 1):
        event = Content(text, entries=[Entry(504, Score(-0.5, [(504, -0.5)]), 0)] if shape else (), index=index)
        _, _, first = writer.stream(event).partition(b"\n\n")
        assert writer.stream(event) == first


@pytest.mark.parametrize("token", ["<|end|>", '<"a\\b">', "\n<turn>\t", "<｜end▁of▁sentence｜>"])
def test_a_control_token_is_masked_however_json_spells_it(token):
    controls = ControlTokens({7: AddedToken(token)})
    [[(key, value)]] = [item.items() for item in controls.mask([{f"a{token}": f"{token}b"}])]
    assert [*controls.split(key), *controls.split(value)] == [f"a{token}", f"{token}b"]
