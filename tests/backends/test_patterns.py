import pytest

from tokenway.backends.patterns import MAX_SHORTEST_MATCH, measure


@pytest.mark.parametrize(
    ("pattern", "shortest"),
    [
        ("", 0),
        ("^ab?c+$", 2),
        ("(ab|c){3,}d*?", 3),
        (r"(?P<x>\p{L}\x41[)\]|]){2}", 6),
        (r"\(a\){2}|bcdef", 4),
        ("(a{1000}){1000}", MAX_SHORTEST_MATCH + 1),
        ("((a{1000}){1000})?", 0),
    ],
)
def test_the_shortest_match_is_counted(pattern, shortest):
    shape = measure(pattern)
    assert (shape.shortest, shape.is_malformed) == (shortest, False)


@pytest.mark.parametrize("pattern", ["(a", "a)", "*", "a|+", "^?", "a{2,1}"])
def test_a_misplaced_bracket_or_repeat_is_seen(pattern):
    assert measure(pattern).is_malformed
