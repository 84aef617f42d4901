"""A stand-in for a model: the next token and its logprobs are a pure function of the ids so far."""

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from zlib import crc32

from tokenizers import Tokenizer

from tests.support.engines import tokenizer_folder

SPLIT_CHARACTERS = "世🦙"  # the test model spells each of these with several tokens
SPLIT_EVERY = 16
ALTERNATIVES = [-1.3862943649291992 - 0.7310585975646973 * rank for rank in range(1, 21)]


class FakeModel:
    """Its state is a checksum of the ids, so a step costs the same however long the prompt is. It never ends a turn."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))
        vocabulary = self.tokenizer.get_vocab()
        words = {i: piece[1:] for piece, i in vocabulary.items() if piece[0] == "Ġ" and piece[1:].isascii()}
        self.words = sorted(i for i, word in words.items() if word.isalpha())[:4096]
        self.text = {i: f" {words[i]}" for i in self.words}
        spellings = [self.tokenizer.encode(character).ids for character in SPLIT_CHARACTERS]
        self.openers = [ids[0] for ids in spellings]
        self.follower = {first: second for ids in spellings for first, second in pairwise(ids)}
        self.text |= dict.fromkeys(self.follower, "")
        self.text |= {ids[-1]: character for ids, character in zip(spellings, SPLIT_CHARACTERS, strict=True)}

    def next_token(self, state: int, last: int) -> int:
        if last in self.follower:
            return self.follower[last]
        if state % SPLIT_EVERY == 0:
            return self.openers[(state >> 8) % len(self.openers)]
        return self.words[(state >> 8) % len(self.words)]

    def ranking(self, state: int, last: int, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens, best first."""
        best = [(self.next_token(state, last), -0.0123456789 - state % 1000 / 2048)]
        return best + [
            (self.words[((state >> 8) + rank) % len(self.words)], ALTERNATIVES[rank - 1]) for rank in range(1, count)
        ]


def advance(state: int, ids: Sequence[int]) -> int:
    return crc32(array("I", ids), state)


@cache
def fake_model() -> FakeModel:
    return FakeModel()


def continuation(ids: Sequence[int], count: int) -> list[int]:
    """The `count` tokens that follow `ids`, whatever the sampling settings."""
    return [token for token, _ in scored_continuation(ids, count)]


def scored_continuation(ids: Sequence[int], count: int) -> list[tuple[int, float]]:
    state, last, scored = advance(0, ids), ids[-1], []
    for _ in range(count):
        scored += fake_model().ranking(state, last, 1)
        last = scored[-1][0]
        state = advance(state, [last])
    return scored
