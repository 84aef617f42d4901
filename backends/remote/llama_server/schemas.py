"""What llama-server can enforce of a JSON Schema."""

from collections.abc import Iterator
from typing import Any

from tokenway.backends.json_schema import Schema, subschemas
from tokenway.backends.remote import keywords
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.bounds import BOUNDS, MAX_INTEGER, highest_integer, lowest_integer
from tokenway.backends.remote.keywords import Objection, Rule, has_type, may_be, object_to, size_of
from tokenway.backends.remote.llama_server.patterns import MAX_REPEATS, fault_of_pattern, rewrite_pattern

_FORMATS = {"date", "time", "date-time", "uuid"}
_MERGED = ("$ref", "properties", "enum", "anyOf")  # all that it reads in a branch of `allOf`
_FAR_FROM_ZERO = 10**6
_ANY_CHARACTER = Alphabet()


def llama_server_schema(source: str, alphabet: Alphabet = _ANY_CHARACTER) -> Any:
    """The schema to send, rewritten where the server would misread it. Raises RequestError if it cannot be enforced."""
    document = keywords.enforceable_document(source, RULES, alphabet)
    for schema in subschemas(document):
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = rewrite_pattern(schema["pattern"])
        if has_type(schema, "integer"):
            _rewrite_integer_bounds(schema)
    return document


def _rewrite_integer_bounds(schema: Schema) -> None:
    """Leaves only a whole `minimum` and `maximum`. The server would round towards zero, perhaps past the other."""
    lowest = lowest_integer(schema)
    highest = highest_integer(schema)
    for keyword in BOUNDS:
        schema.pop(keyword, None)
    # It takes exponential time over the digits of a range that starts far from zero and has no end.
    needs_both_ends = lowest > _FAR_FROM_ZERO or highest < -_FAR_FROM_ZERO
    if needs_both_ends or lowest > -MAX_INTEGER:
        schema["minimum"] = lowest
    if needs_both_ends or highest < MAX_INTEGER:
        schema["maximum"] = highest


def _unknown_keywords(schema: Schema, alphabet: Alphabet) -> Iterator[Objection]:
    yield from object_to(schema, ("patternProperties", *keywords.PROPERTY_COUNTS))
    if may_be(schema, "number"):
        yield from object_to(schema, BOUNDS)
    if schema.get("items") is False:
        yield Objection("items", "a JSON Schema whose 'items' is false")


def _unmerged_all_of(schema: Schema, alphabet: Alphabet) -> Iterator[Objection]:
    """Objects to an `allOf` of anything but objects and enums. The server would make an empty object of it."""
    branches = schema.get("allOf")
    if not isinstance(branches, list) or not all(map(_is_merged, branches)):
        yield from object_to(schema, ["allOf"])


def _is_merged(branch: object) -> bool:
    return isinstance(branch, dict) and not branch.keys().isdisjoint(_MERGED)


def _untyped_lengths(schema: Schema, alphabet: Alphabet) -> Iterator[Objection]:
    if "type" not in schema:
        yield from object_to(schema, keywords.LENGTHS)


def _unread_item_counts(schema: Schema, alphabet: Alphabet) -> Iterator[Objection]:
    """Objects to the counts of an array that need not be met. The server reads only integers, beside `items`."""
    if "items" in schema:
        floats = [keyword for keyword in keywords.ITEM_COUNTS if isinstance(schema.get(keyword), float)]
        yield from object_to(schema, floats)
        return
    is_tuple = "prefixItems" in schema  # of which it writes every item, and no more
    shortest = size_of(schema.get("prefixItems"))
    if schema.get("minItems", 0) > shortest:
        yield from object_to(schema, ["minItems"])
    if not is_tuple or schema.get("maxItems", shortest) < shortest:
        yield from object_to(schema, ["maxItems"])


def _long_repeats(schema: Schema, alphabet: Alphabet) -> Iterator[Objection]:
    for keyword in (*keywords.LENGTHS, *keywords.ITEM_COUNTS):
        count = schema.get(keyword, 0)
        means_no_limit = keyword.startswith("max") and count == keywords.MAX_COUNT
        if count > MAX_REPEATS and not means_no_limit:
            yield Objection(keyword, f"a JSON Schema with a {keyword!r} above {MAX_REPEATS:,}")


# The order matters: each rule sees only what those before it have left.
RULES: tuple[Rule, ...] = (
    keywords.never_enforced(),
    _unknown_keywords,
    keywords.clashing_branches,
    _unmerged_all_of,
    keywords.overridden_limits,
    keywords.patterns(fault_of_pattern),
    keywords.formats(_FORMATS),
    keywords.overridden_lengths,
    keywords.impossible_counts,
    keywords.unlisted_required,
    _untyped_lengths,
    _unread_item_counts,
    _long_repeats,
    keywords.oversized_integer_bounds,
    keywords.empty_integer_range,
)
