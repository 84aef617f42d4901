"""Each shortcut on the path of a request gives what the long way does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.backends.reference import tokenizer
from tokenway.backends import Score, Step
from tokenway.gateway.dialects.chat.writer import ChatWriter
from tokenway.gateway.dialects.shared.writer import Envelope
from tokenway.gateway.events import Content, Entry, coalesce
from tokenway.gateway.schema import Prompt
from tokenway.gateway.text.formats.families import REASONING_FORMATS
from tokenway.gateway.text.formats.output import OutputParser, OutputSyntax
from tokenway.gateway.text.reader import AnswerReader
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


@pytest.mark.parametrize("family", sorted(REASONING_FORMATS))
@given(data=st.data())
def test_a_reply_that_begins_plainly_is_read_as_the_parser_reads_it(family, data):
    _, reasoning = REASONING_FORMATS[family]
    markers = [marker for marker in reasoning.markers if marker]
    pieces = ["Hi", " there", " ", "\n", "\x1c", "\u3000", "é", *markers, *(it[:2] for it in markers)]
    texts = [*dict.fromkeys(pieces)]
    ids = data.draw(st.lists(st.integers(0, len(texts) - 1), min_size=1, max_size=6))
    controls = {i: AddedToken(text) for i, text in enumerate(texts) if text in markers and data.draw(st.booleans())}

    def read(*, shortcut):
        syntax = OutputSyntax(reasoning, [], ControlTokens(controls))
        if not shortcut:
            syntax.plain_starts = frozenset()
        parser = OutputParser(syntax, None, str)
        reader = AnswerReader(0, dict(enumerate(map(str.encode, texts))), frozenset(), parser=parser)
        events = reader.read(Step(ids, [Score(-1.0)] * len(ids), "length"))
        said = [(type(it), it.text, list(it.ids), list(it.entries)) for it in coalesce(events)]
        return said, reader.reasoning_tokens, parser.thought, parser.answering

    assert read(shortcut=True) == read(shortcut=False)
