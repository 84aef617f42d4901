"""What every engine must agree with: a plain float32 forward pass, with no cache and no batch."""

from functools import cache

from tests.support.engines import MODEL, model_folder
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.tokens.tokenizer import Tokenizer


@cache
def tokenizer(model=MODEL):
    return Tokenizer(load_model_text(str(model_folder(model))))


@cache
def _model():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.float32).requires_grad_(False)


@cache
def _logits(ids):
    import torch

    return _model()(torch.tensor([ids])).logits[0]


def logits_before(prompt, ids):
    """One row for each of `ids`: what the model makes of all that precedes it."""
    return _logits((*prompt, *ids[:-1]))[len(prompt) - 1 :].clone()


class OtherVocabulary:
    """The test model's tokens under other ids, as another model of the same size would have them."""

    def __init__(self):
        self.own = tokenizer()
        self.size, self.end_ids, self.control_ids = self.own.size, self.own.end_ids, self.own.control_ids
        self.encode_plain = self.own.encode_plain

    def token_bytes(self, token_id):
        return self.own.token_bytes(token_id if token_id < 1000 else token_id ^ 1)
