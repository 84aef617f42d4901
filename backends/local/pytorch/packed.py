"""The fast path: every sequence of a step goes through the model in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenway.backends.local.model import Limits, Span
from tokenway.backends.local.pytorch.attention import Batch, current_batch
from tokenway.backends.local.pytorch.kv_pool import Pool
from tokenway.backends.local.pytorch.model import TorchModel
from tokenway.backends.local.pytorch.transfers import upload
from tokenway.backends.local.pytorch.vision import Pixels


class PackedModel(TorchModel):
    def __init__(self, network: PreTrainedModel, limits: Limits, vocabulary_size: int) -> None:
        super().__init__(network, limits, vocabulary_size)
        self.pool = Pool(limits.cache_tokens)
        self._is_spread = len({weights.device for weights in network.parameters()}) > 1

    def logits(self, spans: Sequence[Span]) -> Tensor:
        if not any(span.image for span in spans):
            return self._run(spans)
        # An image has a pass to itself: the model would take another sequence's placeholder for a part of it.
        rows = {span.slot: self._run([span]) for span in spans if span.image}
        if text := [span for span in spans if not span.image]:
            parts = self._run(text).split_with_sizes([span.outputs for span in text])
            rows |= {span.slot: part for span, part in zip(text, parts, strict=True)}
        return torch.cat([rows[span.slot] for span in spans])

    def _run(self, spans: Sequence[Span]) -> Tensor:
        ends = accumulate(len(span.ids) for span in spans)
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]
        inputs, kept = self._inputs(spans), wanted or [0]
        previous = current_batch.set(Batch(spans, self.pool))
        try:
            logits: Tensor = self._network(
                **inputs,
                # Given a mask, transformers does not look for sequence borders of its own in the positions.
                attention_mask=torch.ones_like(inputs["input_ids"], dtype=torch.bool),
                # A list can index the last layer's output on any device, but copying it there waits for that device.
                logits_to_keep=kept if self._is_spread else upload(kept, self._device),
                use_cache=False,
            ).logits
        finally:
            current_batch.reset(previous)
        return logits[0, : len(wanted)]

    def _inputs(self, spans: Sequence[Span]) -> dict[str, Any]:
        if isinstance(image := spans[0].image, Pixels):
            return image.step_inputs(self._network, spans[0])
        ids = [token for span in spans for token in span.ids]
        positions = [at - span.lag for span in spans for at in range(span.start, span.end)]
        return {"input_ids": upload([ids], self._device), "position_ids": upload([positions], self._device)}
