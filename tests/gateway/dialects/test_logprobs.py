from math import inf

from tokenway.backends import Score
from tokenway.gateway.dialects.shared.logprobs import Translator
from tokenway.gateway.events import Entry

SPELLINGS = {1: ("A", (65,)), 2: ("A", (65,)), 3: ("B", (66,))}
ENTRY = Entry(3, Score(-inf, [(1, -0.5), (2, -1.0), (3, -inf)]), 0)


def test_minus_infinity_is_a_number_in_every_shape():
    translator = Translator(SPELLINGS)
    (token,) = translator.tokens([ENTRY])
    assert (token.logprob, token.top_logprobs[2].logprob) == (-9999.0, -9999.0)
    assert translator.together([3], [ENTRY.score]).token_logprobs == [-9999.0]
    assert translator.completion([ENTRY], 0).token_logprobs == [-9999.0]


def test_alternatives_that_are_spelled_alike_are_all_kept():
    assert Translator(SPELLINGS).completion([ENTRY], 0).top_logprobs == [{"A": -0.5, "token_id:2": -1.0, "B": -9999.0}]
