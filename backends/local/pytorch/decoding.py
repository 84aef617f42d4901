"""The decoding step of a GPU: a few tokens of each sequence, padded to one of a few sizes.

Launched one by one, a step's operations take several times as long as the GPU needs for them. With fixed shapes and
inputs that stay in one place, a step can be recorded once and replayed.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenway.backends.local.arrays import Ids
from tokenway.backends.local.drafts import MAX_DRAFT_ROWS
from tokenway.backends.local.model import Limits, Span, wanted_rows
from tokenway.backends.local.pytorch.cell_attention import Cells, current_cells
from tokenway.backends.local.pytorch.kv_pool import Pool
from tokenway.backends.local.pytorch.transfers import upload
from tokenway.backends.local.pytorch.trial import TRIAL_LIMITS

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)  # tokens

Run = Callable[[], Tensor]  # reads the step's inputs, and returns a row of logits for each


class DecodingStep:
    """The inputs of a step on the device, and a way to run it for each size."""

    def __init__(self, network: PreTrainedModel, pool: Pool, limits: Limits) -> None:
        most = limits.max_concurrency + min(MAX_DRAFT_ROWS, limits.max_concurrency * limits.draft_tokens)
        sizes = SIZES[: np.searchsorted(SIZES, max(most, TRIAL_LIMITS.batch_tokens)) + 1]
        most_cells = max(limits.max_concurrency * limits.context_length, TRIAL_LIMITS.cache_tokens)
        self.runs: dict[int, Run] = {size: partial(self._run, size) for size in sizes}
        self._network = network
        self._pool = pool
        self._device = network.device
        self._inputs = torch.zeros(5, sizes[-1], dtype=torch.int64, device=self._device)  # see `_columns`
        self._inputs[-1] = 1  # until the first step, every token sees the first cell
        self._listed = torch.zeros(most_cells, dtype=torch.int32, device=self._device)

    def takes(self, spans: Sequence[Span]) -> bool:
        return sum(len(span.ids) for span in spans) <= max(self.runs)

    def logits(self, spans: Sequence[Span]) -> Tensor:
        """One row for each wanted output, in order."""
        columns = _columns(spans)
        size = min(size for size in self.runs if size >= len(columns))
        # Padding repeats a token, which writes the same cell again. The earliest has the least to read.
        padding = columns[[columns[:, 1].argmin()] * (size - len(columns))]
        self._inputs[:, :size] = upload(np.concatenate([columns, padding]).T.copy(), self._device)
        listed = np.concatenate([span.cells for span in spans], dtype=np.int32)
        self._listed[: len(listed)].copy_(torch.from_numpy(listed), non_blocking=True)
        wanted = upload(wanted_rows(spans), self._device)
        return self.runs[size]().index_select(0, wanted)

    def _run(self, size: int) -> Tensor:
        inputs = self._inputs[:, :size]
        previous = current_cells.set(Cells(self._pool, inputs[2], self._listed, inputs[3:]))
        try:
            return forward(self._network, inputs[0], inputs[1])
        finally:
            current_cells.reset(previous)


def forward(network: PreTrainedModel, ids: Tensor, positions: Tensor) -> Tensor:
    """The network's part of a step, which reads no value back and so traces whole."""
    ids, positions = ids[None], positions[None]
    # Given a mask, transformers does not look for sequence borders of its own in the positions.
    mask = torch.ones_like(ids, dtype=torch.bool)
    logits: Tensor = network(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).logits
    return logits[0]


def _columns(spans: Sequence[Span]) -> Ids:
    """For each token: its id, its position, its cell, and the bounds of what it sees among the listed cells."""
    columns = []
    first = 0
    for span in spans:
        for index, token in enumerate(span.ids, span.start):
            columns.append((token, index - span.lag, span.cells[index], first, first + index + 1))
        first += span.end
    return np.array(columns, np.int64)
