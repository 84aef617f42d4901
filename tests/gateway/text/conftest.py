"""Two kinds of tokenizer, each as a model folder: the test model's byte-level BPE, and a tiny SentencePiece."""

import json
import random

import pytest
import sentencepiece

from tests.support.engines import tokenizer_folder
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

WORDS = "the cat sat on a mat but why not stop here hello world end user s 12 é [ INST ] < / >"


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    from transformers import LlamaTokenizer

    folder = tmp_path_factory.mktemp("sentencepiece")
    draw = random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(draw.choices(WORDS.split(), k=12)) for _ in range(300)),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def folder(request):
    return tokenizer_folder() if request.param == "byte-level" else request.getfixturevalue("sentencepiece_folder")


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer(load_model_text(str(folder)))


@pytest.fixture(scope="session")
def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)
