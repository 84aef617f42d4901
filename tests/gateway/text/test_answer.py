"""Whatever the tokens and however they arrive, the answer equals a plain decode of all of them, cut once."""

from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenway.backends import Score, Step
from tokenway.gateway.events import Finish, fold
from tokenway.gateway.text.reader import AnswerReader
from tokenway.gateway.text.tokens.stop_strings import StopMatcher

FRAGMENTS = ["the", " the", " cat", " ", "\n", "stop", " stop here", "é", "你好", "🦙", "aab"]
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12).map("".join)


def read(tokenizer, ids, cuts=(), stops=(), scored=True):
    reader = AnswerReader(0, tokenizer.bytes_of, tokenizer.end_ids, StopMatcher(stops) if stops else None)
    events = []
    for start, end in pairwise([0, *sorted({cut for cut in cuts if 0 < cut < len(ids)}), len(ids)]):
        scores = [Score(-float(i)) for i in range(start, end) if scored]
        events += reader.read(Step(ids[start:end], scores, "length" if end == len(ids) else None))
        if isinstance(events[-1], Finish):
            break
    return events


@given(st.data())
def test_any_tokens_give_their_bytes_decoded_with_replacement(tokenizer, data):
    awkward = tokenizer.encode_plain("你好🦙é the\U0010ffff\ud7ff")
    ids = data.draw(st.lists(st.sampled_from(awkward) | st.integers(3, tokenizer.size - 1), min_size=1))
    cuts = data.draw(st.lists(st.integers(0, len(ids))))
    whole = fold(read(tokenizer, ids, cuts))
    assert whole.content == tokenizer.spell(ids).decode(errors="replace")
    assert fold(read(tokenizer, ids, cuts, scored=False)).content == whole.content
    assert [(entry.id, entry.score.logprob) for entry in whole.entries] == [(t, -i) for i, t in enumerate(ids)]


@given(texts)
def test_an_offset_is_that_of_the_character_holding_the_tokens_first_byte(tokenizer, text):
    ids = tokenizer.encode_plain(text)
    starts = [0, *accumulate(len(tokenizer.token_bytes(token)) for token in ids[:-1])]
    offsets = [len(text.encode()[:start].decode(errors="ignore")) for start in starts]
    assert [entry.offset for entry in fold(read(tokenizer, ids)).entries] == offsets


@settings(max_examples=300)
@given(texts, st.data())
def test_stop_strings_cut_the_text_and_its_entries(tokenizer, text, data):
    slices = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 8), st.sampled_from(["", "", "!"]))
    stops = [text[start : start + size] + miss for start, size, miss in data.draw(st.lists(slices, min_size=1))]
    ids = tokenizer.encode_plain(text)
    used, content, finish = len(ids), text, "length"
    for count in range(1, len(ids) + 1):
        so_far = tokenizer.spell(ids[:count]).decode(errors="ignore")
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            used, content, finish = count, so_far[: min(found)], "stop"
            break

    whole = fold(read(tokenizer, ids, data.draw(st.lists(st.integers(0, len(ids)))), stops))
    assert (whole.content, whole.finish, whole.ids) == (content, finish, ids[:used])
    kept = [token for i, token in enumerate(ids) if len(tokenizer.spell(ids[:i])) < len(content.encode())]
    assert [entry.id for entry in whole.entries] == kept


def test_text_that_cannot_begin_a_stop_string_is_not_held_back(tokenizer):
    ids = tokenizer.encode_plain(" the cat")
    first, *rest = read(tokenizer, ids, [len(tokenizer.encode_plain(" the"))], ["cat!"])
    assert (first.text, fold(rest).content) == (" the", " cat")


def test_the_end_of_turn_has_no_text_or_entry_and_still_counts(tokenizer):
    ids = tokenizer.encode_plain(" the cat")
    whole = fold(read(tokenizer, [*ids, *tokenizer.end_ids]))
    assert (whole.content, whole.finish, len(whole.entries)) == (" the cat", "stop", len(ids))
    assert len(whole.ids) == len(ids) + 1
