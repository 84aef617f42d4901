"""The path for any architecture: one sequence at a time, with the model's own cache, as `generate` runs it."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from msgspec import Struct
from transformers import PreTrainedModel

from tokenway.backends.local.model import Limits, Span
from tokenway.backends.local.pytorch.model import TorchModel
from tokenway.backends.local.pytorch.vision import Pixels

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class History(Struct):
    tokens: list[int] = []
    cache: dict[str, Any] = {}  # the keyword argument that hands the model its own cache back
    cached: int = 0


class PlainModel(TorchModel):
    """Many recurrent layers take a whole prompt or one token, and nothing between: so chunks are saved up."""

    def __init__(self, network: PreTrainedModel, limits: Limits, vocabulary_size: int, *, use_cache: bool) -> None:
        super().__init__(network, limits, vocabulary_size)
        self._use_cache = use_cache
        self._parameters = signature(network.forward).parameters
        self._histories: dict[int, History] = {}

    def logits(self, spans: Sequence[Span]) -> torch.Tensor:
        rows = []
        for span in spans:
            history = self._histories.setdefault(span.slot, History())
            if isinstance(span.image, Pixels):
                rows += [self._read_image(history, span, span.image)] * span.outputs
            else:
                history.tokens += span.ids
                rows += [
                    self._read_text(history, end + 1, span.lag) for end in range(span.end - span.outputs, span.end)
                ]
        return torch.stack(rows) if rows else torch.empty(0, self.vocabulary_size)

    def truncate(self, slot: int, length: int) -> None:
        self._histories.pop(slot, None)

    def _read_text(self, history: History, end: int, lag: int) -> torch.Tensor:
        device = self._device
        inputs = {"input_ids": torch.tensor([history.tokens[history.cached : end]], device=device)}
        if history.cached and "position_ids" in self._parameters:
            inputs["position_ids"] = torch.arange(history.cached - lag, end - lag, device=device)[None]
        return self._run(history, end, inputs)

    def _read_image(self, history: History, span: Span, image: Pixels) -> torch.Tensor:
        if history.cached < span.start:
            self._read_text(history, span.start, span.lag)
        history.tokens += image.ids
        return self._run(history, span.end, image.step_inputs(self._network, span))

    def _run(self, history: History, end: int, inputs: dict[str, Any]) -> torch.Tensor:
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}
        output = self._network(**inputs, **history.cache, **last_only, use_cache=self._use_cache)
        caches = [output[name] for name in CACHE_NAMES if name in output]
        if self._use_cache and caches:
            name = next(name for name in CACHE_NAMES if name in self._parameters)
            history.cache, history.cached = {name: caches[0]}, end
        logits: torch.Tensor = output.logits[0, -1].clone()
        return logits
