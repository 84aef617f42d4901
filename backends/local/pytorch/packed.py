"""The fast path: every sequence of a step goes through the model in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from transformers import PreTrainedModel

from tokenway.backends.local.model import Limits, Logits, Model, Span
from tokenway.backends.local.pytorch.attention import Batch, Pool, current_batch, upload


class PackedModel(Model):
    def __init__(self, network: PreTrainedModel, limits: Limits, vocabulary_size: int) -> None:
        self.limits = limits
        self.vocabulary_size = vocabulary_size
        self.pool = Pool(limits.cache_tokens)
        self._network = network
        self._device = network.device

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Logits:
        batch = Batch(spans, self.pool, self._device)
        slots = [span.slot for span in batch.spans]
        ends = dict(zip(slots, accumulate(len(span.ids) for span in batch.spans), strict=True))
        wanted = [row for span in spans for row in range(ends[span.slot] - span.outputs, ends[span.slot])]
        ids = upload([[token for span in batch.spans for token in span.ids]], self._device)
        positions = upload([[at for span in batch.spans for at in range(span.start, span.end)]], self._device)
        previous = current_batch.set(batch)
        try:
            output = self._network(
                input_ids=ids,
                position_ids=positions,
                # Given a mask, transformers does not look for sequence borders of its own in the positions.
                attention_mask=torch.ones_like(ids, dtype=torch.bool),
                logits_to_keep=upload(wanted or [0], self._device),
                use_cache=False,
            )
        finally:
            current_batch.reset(previous)
        logits: Logits = output.logits[0, : len(wanted)].float().cpu().numpy()  # the step's one wait for the device
        return logits
