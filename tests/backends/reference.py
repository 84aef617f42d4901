"""The test model as the gateway tokenizes it, and as a plain forward pass computes it."""

from functools import cache

from tests.support.engines import MODEL, model_folder, tokenizer_folder
from tokenway.backends.contract import Reference
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.tokens.tokenizer import Tokenizer


@cache
def tokenizer(model=MODEL):
    return Tokenizer(load_model_text(str(tokenizer_folder(model))))


@cache
def shared_reference():
    return Reference(str(model_folder()))


def logits_before(prompt, ids):
    return shared_reference().logits_before(prompt, ids)
