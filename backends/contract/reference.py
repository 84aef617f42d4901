"""What every engine must agree with: a plain float32 forward pass of the test model, with no cache and no batch."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from huggingface_hub import hf_hub_download

from tokenway.backends import Score
from tokenway.backends.contract.vocabulary import ModelVocabulary

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Reference:
    """`source` is the test model's Hub id, or a folder that holds it. Its weights are loaded on first use."""

    def __init__(self, source: str = MODEL) -> None:
        self.source = source
        local = Path(source, "tokenizer.json")
        self.tokenizer_json = str(local) if local.is_file() else hf_hub_download(source, "tokenizer.json")
        self.vocabulary = ModelVocabulary(self.tokenizer_json)
        self._logits: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def _network(self) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.source, dtype="float32").requires_grad_(False)

    def logits_before(self, prompt: Sequence[int], ids: Sequence[int]) -> "Tensor":
        """One row for each of `ids`: what the model makes of all that precedes it."""
        import torch

        tokens = (*prompt, *ids[:-1])
        if tokens not in self._logits:
            self._logits[tokens] = self._network(torch.tensor([tokens])).logits[0]
        return self._logits[tokens][len(prompt) - 1 :].clone()

    def assert_greedy(self, prompt: Sequence[int], ids: list[int]) -> None:
        assert ids == self.logits_before(prompt, ids).argmax(-1).tolist()

    def assert_raw(self, prompt: Sequence[int], ids: list[int], scores: Sequence[Score], tolerance: float) -> None:
        for token, score, row in zip(ids, scores, self.logits_before(prompt, ids).log_softmax(-1), strict=True):
            assert score.logprob == pytest.approx(row[token].item(), abs=tolerance)
            values = [logprob for _, logprob in score.top]
            assert values == sorted(values, reverse=True)
            assert values == pytest.approx(row.topk(len(values)).values.tolist(), abs=tolerance)
            assert values == pytest.approx([row[other].item() for other, _ in score.top], abs=tolerance)
