"""Large replies as JSON, a piece at a time. One call to the encoder holds the GIL, however long it takes."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar, cast

from msgspec import Raw, Struct, structs

from tokenway.gateway.dialects.shared.writer import encode

T = TypeVar("T")

PIECE_VALUES = 50_000  # a few milliseconds
_BYTES_PER_VALUE = 20
_ITEMS_AT_ONCE = 256
_GAP = secrets.token_hex(16).encode()


def encoded_list(items: Iterable[T]) -> list[T]:
    """JSON that takes a list's place in a reply. A million objects alive at once would scatter the heap for good."""
    unread, pieces = iter(items), []
    while piece := list(islice(unread, _ITEMS_AT_ONCE)):
        pieces.append(encode(piece)[1:-1])
    return cast("list[T]", Raw(b"[%b]" % b",".join(pieces)))


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """The pieces join to `encode(value)`."""
    if (size := estimate_values(value)) <= PIECE_VALUES:
        yield encode(value)
    elif isinstance(value, list):
        step = max(1, PIECE_VALUES * len(value) // size)
        for start in range(0, len(value), step):
            yield b"," if start else b"["
            yield from encode_in_pieces(value[start]) if step == 1 else [encode(value[start : start + step])[1:-1]]
        yield b"]"
    elif isinstance(value, Raw):
        data, step = memoryview(value), PIECE_VALUES * _BYTES_PER_VALUE
        yield from (bytes(data[start : start + step]) for start in range(0, len(data), step))
    elif isinstance(value, Struct):
        large = {name: it for name, it in structs.asdict(value).items() if estimate_values(it) > 1 + PIECE_VALUES // 8}
        first, *others = encode(structs.replace(value, **dict.fromkeys(large, Raw(_GAP)))).split(_GAP)
        yield first
        for field, following in zip(large.values(), others, strict=True):
            yield from encode_in_pieces(field)
            yield following
    else:
        yield encode(value)


def estimate_values(value: object) -> int:
    """A list's last item stands for all of them."""
    if isinstance(value, list):
        return len(value) * estimate_values(value[-1]) if value else 1
    if isinstance(value, Raw):
        return 1 + len(value) // _BYTES_PER_VALUE
    if isinstance(value, dict):
        return len(value) * estimate_values(next(iter(value.values()))) if value else 1
    return sum(map(estimate_values, structs.astuple(value))) if isinstance(value, Struct) else 1
