"""The fast path: every sequence of a step goes through the model in one forward pass."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenway.backends.local.model import Limits, Logits, Model, Span
from tokenway.backends.local.pytorch.attention import Batch, Pool, current_batch, upload
from tokenway.backends.local.pytorch.vision import Pixels


class PackedModel(Model):
    def __init__(self, network: PreTrainedModel, limits: Limits, vocabulary_size: int) -> None:
        self.limits = limits
        self.vocabulary_size = vocabulary_size
        self.pool = Pool(limits.cache_tokens)
        self._network = network
        self._device = network.device

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Logits:
        if not any(span.image for span in spans):
            return self._run(spans)
        # An image has a pass to itself: the model would take another sequence's placeholder for a part of it.
        rows = {span.slot: self._run([span]) for span in spans if span.image}
        if text := [span for span in spans if not span.image]:
            parts = np.split(self._run(text), list(accumulate(span.outputs for span in text[:-1])))
            rows |= {span.slot: part for span, part in zip(text, parts, strict=True)}
        return np.concatenate([rows[span.slot] for span in spans])

    def _run(self, spans: Sequence[Span]) -> Logits:
        batch = Batch(spans, self.pool, self._device)
        slots = [span.slot for span in batch.spans]
        ends = dict(zip(slots, accumulate(len(span.ids) for span in batch.spans), strict=True))
        wanted = [row for span in spans for row in range(ends[span.slot] - span.outputs, ends[span.slot])]
        inputs = self._inputs(batch.spans)
        previous = current_batch.set(batch)
        try:
            output = self._network(
                **inputs,
                # Given a mask, transformers does not look for sequence borders of its own in the positions.
                attention_mask=torch.ones_like(inputs["input_ids"], dtype=torch.bool),
                logits_to_keep=upload(wanted or [0], self._device),
                use_cache=False,
            )
        finally:
            current_batch.reset(previous)
        logits: Logits = output.logits[0, : len(wanted)].float().cpu().numpy()  # the step's one wait for the device
        return logits

    def _inputs(self, spans: Sequence[Span]) -> dict[str, Any]:
        if isinstance(image := spans[0].image, Pixels):
            return image.step_inputs(self._network, spans[0])
        ids = [token for span in spans for token in span.ids]
        positions = [at - span.lag for span in spans for at in range(span.start, span.end)]
        return {"input_ids": upload([ids], self._device), "position_ids": upload([positions], self._device)}
