"""The KV cache of the batched path, and how a step's sequences are laid out over it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tokenway.backends.local.arrays import Ids
from tokenway.backends.local.model import Span
from tokenway.backends.local.pytorch.transfers import upload

MAX_GROUP_CELLS = 1 << 16  # bounds the copy that a group's keys are gathered into
CALL_BYTES = {"cpu": 1 << 20, "cuda": 1 << 26}  # copying this much of a layer's cache costs about one more call

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # may (batch, head, query position) see key position?


class Pool:
    """Keys and values of every cell. A layer's shapes, device and window are learnt from its first call."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.windows: list[int] = []  # the most positions that a token sees in each layer, its own among them

    @property
    def bytes_per_cell(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for keys, values in self.layers:
            sizes[keys.device] += keys[0].nbytes + values[0].nbytes
        return sizes

    def add_layer(self, key: Tensor, value: Tensor, rule: Rule) -> None:
        """Makes room for a layer whose keys and values are like these."""
        keys, values = (new.new_empty(self._cells, *new.shape[1:]) for new in (key, value))
        self.layers.append((keys, values))
        positions = torch.arange(self._cells, device="cpu")
        self.windows.append(int(rule(positions[0], positions[0], positions[-1], positions).sum()))

    def store(self, layer: int, cells: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes (tokens, heads, width), and returns the layer's whole pool."""
        keys, values = self.layers[layer]
        return keys.index_copy_(0, cells, key), values.index_copy_(0, cells, value)


class Group:
    """Spans that attend in one call. A lone one reads its cells where they lie; several are copied side by side."""

    def __init__(self, spans: Sequence[Span], first_rows: Sequence[int], call_cells: int, device: torch.device) -> None:
        self.size, self.length = len(spans), max(span.end for span in spans)
        self.tokens = max(len(span.ids) for span in spans)  # a shorter span repeats its last one
        offsets = np.minimum(np.arange(self.tokens), [[len(span.ids) - 1] for span in spans])
        self.rows: Ids = np.add(offsets, np.reshape(first_rows, (-1, 1))).ravel()  # in the packed row
        self._positions = upload(offsets + [[span.start] for span in spans], device)
        self._is_image = spans[0].image is not None
        self._masks: dict[tuple[Rule, int], Tensor] = {}
        if self.size == 1:
            pieces = list(_pieces(spans[0].cells, call_cells if spans[0].is_short else self.length))
        else:
            cells = np.empty((self.size, self.length), np.int64)
            for padded, span in zip(cells, spans, strict=True):
                # A sequence is padded with its own cell: masking would not hide a NaN in somebody else's.
                padded[: span.end], padded[span.end :] = span.cells, span.cells[0]
            pieces = [cells.ravel()]
        self._pieces = [piece if isinstance(piece, slice) else upload(piece, device) for piece in pieces]

    def read(self, pool: Tensor) -> list[Tensor]:
        """Its keys or values, in pieces of (sequences, heads, cells, width)."""
        pieces = (pool[at] if isinstance(at, slice) else pool.index_select(0, at) for at in self._pieces)
        return [piece.view(self.size, -1, *pool.shape[1:]).transpose(1, 2) for piece in pieces]

    def mask(self, rule: Rule, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """To add to scores of (sequences, heads, `repeats` times the tokens, cells)."""
        if (rule, repeats) not in self._masks:
            queries = self._positions.repeat(1, repeats)[:, None, :, None]
            keys = torch.arange(self.length, device=queries.device)
            zero = queries.new_zeros(())
            visible = rule(zero, zero, queries, keys)
            if not self._is_image:  # in some models, such as Gemma 3, an image's tokens see its later ones
                visible = visible & (keys <= queries)
            self._masks[rule, repeats] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks[rule, repeats]


class Layout:
    """A step's spans, packed into one row in their order, as the layers on one device see them."""

    def __init__(self, spans: Sequence[Span], cell_bytes: int, device: torch.device) -> None:
        call_cells = CALL_BYTES.get(device.type, CALL_BYTES["cuda"]) // cell_bytes
        starts = accumulate((len(span.ids) for span in spans), initial=0)
        first_rows = dict(zip((span.slot for span in spans), starts, strict=False))
        self.groups: list[Group] = []
        for members in _grouped(spans, call_cells):
            members.sort(key=lambda span: first_rows[span.slot])  # a step of one group then needs no reordering
            self.groups.append(Group(members, [first_rows[span.slot] for span in members], call_cells, device))
        self.new_cells = upload(np.concatenate([span.cells[span.start :] for span in spans]), device)
        rows = np.concatenate([group.rows for group in self.groups])
        in_order = np.array_equal(rows, np.arange(len(self.new_cells)))
        self._rows = None if in_order else upload(rows, device)
        self._back = None if in_order else upload(np.unique(rows, return_index=True)[1], device)

    def split(self, queries: Tensor) -> Sequence[Tensor]:
        """The rows of each group."""
        ordered = queries if self._rows is None else queries.index_select(0, self._rows)
        return ordered.split_with_sizes([len(group.rows) for group in self.groups])

    def join(self, outputs: list[Tensor]) -> Tensor:
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined if self._back is None else joined.index_select(0, self._back)


def _grouped(spans: Sequence[Span], call_cells: int) -> Iterator[list[Span]]:
    """Sequences share a call only while copying one costs less than a call of its own."""
    group: list[Span] = []
    for span in sorted(spans, key=lambda span: -span.end):
        if not span.is_short or span.end > call_cells:
            yield [span]
            continue
        # Padding is copied and attended to as well.
        if group and (4 * (group[0].end - span.end) > call_cells or group[0].end * len(group) > MAX_GROUP_CELLS):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _pieces(cells: Ids, worthwhile: int) -> Iterator[slice | Ids]:
    """In order: a slice for each run of at least `worthwhile` neighbouring cells, and the cells between them."""
    edges = np.concatenate(([0], np.flatnonzero(np.diff(cells) != 1) + 1, [len(cells)]))
    done = 0
    for run in np.flatnonzero(np.diff(edges) >= min(worthwhile, len(cells))):
        start, end = edges[run : run + 2].tolist()
        if done < start:
            yield cells[done:start]
        yield slice(int(cells[start]), int(cells[end - 1]) + 1)
        done = end
    if done < len(cells):
        yield cells[done:]
