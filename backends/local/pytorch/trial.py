"""Tries a way of running a model against a plain forward pass, before any request depends on it."""

import logging
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenway.backends.local.engine import describe
from tokenway.backends.local.model import Limits, Model, Span

log = logging.getLogger(__name__)

LENGTH = 6
TRIAL_LIMITS = Limits(context_length=LENGTH, max_concurrency=2, cache_tokens=2 * LENGTH, batch_tokens=2 * LENGTH)


class Trial:
    """Two sequences side by side, over three steps: it shows state that leaks between them or is lost between steps."""

    @torch.inference_mode()
    def __init__(self, network: PreTrainedModel) -> None:
        table: Any = network.get_input_embeddings()  # an adapter may have wrapped it
        embeddings = len(table.weight)
        self._ids = np.random.default_rng(0).integers(min(embeddings, 2000), size=(2, LENGTH))
        logits = network(input_ids=torch.tensor(self._ids, device=network.device), use_cache=False).logits
        self._expected = logits.float().cpu().numpy()
        self._tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
        self.vocabulary_size: int = min(embeddings, logits.shape[-1])

    def passes(self, model: Model) -> bool:
        steps = [(0, LENGTH - 2), (LENGTH - 2, LENGTH - 1), (LENGTH - 1, LENGTH)]
        try:
            found = np.stack([model.forward([self._span(slot, *step) for slot in (0, 1)]) for step in steps], axis=1)
            expected = self._expected[:, -len(steps) :]
            return bool(np.abs(found - expected).mean() <= self._tolerance * expected.std())
        except Exception as error:
            log.debug("%s failed its trial: %s", type(model).__name__, describe(error))
            return False

    def _span(self, slot: int, start: int, end: int) -> Span:
        return Span(slot, start, self._ids[slot, start:end].tolist(), 1, slot * LENGTH + np.arange(end))
