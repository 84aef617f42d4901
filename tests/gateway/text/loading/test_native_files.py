"""Small tekken.json, SentencePiece and tiktoken files, made here."""

import json
import random
import subprocess
import sys
from base64 import b64encode
from codecs import BOM_UTF8

import pytest
import sentencepiece

from tests.support.engines import tokenizer_folder
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

RANKS = [b64encode(token).decode() for token in [*(bytes([byte]) for byte in range(256)), b"ab", b"cd"]]
WORDS = ["the", "cat", "sat", "on", "a", "mat", "but", "why", "not", "stop", "here", "hello", "world", "12", "é"]
LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 310}


def load(folder):
    return Tokenizer(load_model_text(str(folder)))


def write_tekken(folder, controls=("<unk>", "<s>", "</s>", "[THINK]"), **config):
    sizes = {"default_vocab_size": 6 + 257, "default_num_special_tokens": 6}
    file = {
        "config": {"pattern": r"\S+|\s", "version": "v13", **sizes, **config},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(RANKS)],
        "special_tokens": controls and [{"rank": rank, "token_str": text} for rank, text in enumerate(controls)],
    }
    (folder / "tekken.json").write_bytes(BOM_UTF8 + json.dumps(file, indent=1).replace("\n", "\r\n").encode())


def train(folder, **options):
    draw = random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(draw.choices(WORDS, k=12)) for _ in range(100)),
        model_prefix=folder / "tokenizer",
        minloglevel=2,
        **LLAMA | {"remove_extra_whitespaces": False, "hard_vocab_limit": False} | options,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_tekken_has_its_listed_controls_and_only_as_many_tokens_as_its_config_says(tmp_path):
    write_tekken(tmp_path)
    tokenizer = load(tmp_path)
    assert tokenizer.encode("[THINK]abcd<SPECIAL_5>", add_special_tokens=True) == [1, 3, 262, 6 + 99, 6 + 100, 5]
    assert (tokenizer.size, tokenizer.end_ids) == (263, {2})
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"controls": None}, "does not list its special tokens.*download it again"),
        ({"default_vocab_size": 999}, "ranks are missing.*download it again"),
        ({"pattern": None}, "pattern.*download it again"),
        ({"pattern": "("}, "does not compile.*--tokenizer"),
        ({"controls": ("<s>", "<s>")}, "two of its tokens are '<s>'.*--tokenizer"),
    ],
)
def test_a_wrong_tekken_file_is_refused(tmp_path, changes, message):
    write_tekken(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


def test_tekken_is_preferred_to_a_sentencepiece_file(tmp_path):
    write_tekken(tmp_path)
    train(tmp_path)
    assert load(tmp_path).size == 263


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {"byte_fallback": False, "vocab_size": 60},
        {"user_defined_symbols": ["<b>", "<b>>", "▁▁", "\n", "a.c"]},
        {"user_defined_symbols": ["<b>"], "add_dummy_prefix": False},
    ],
)
def test_sentencepiece_options_give_the_librarys_ids(tmp_path, options):
    theirs = train(tmp_path, **options)
    tokenizer = load(tmp_path)
    for text in ["the cat", "  hello   world ", "你好 cat", "<b>", "a<b>>cat<b> sat\nthe", "<b><0x41>", "a.c abc"]:
        assert tokenizer.encode(text, add_special_tokens=True) == theirs.encode(text, add_bos=True), text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "unigram"}, "not BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalizes"),
        ({"remove_extra_whitespaces": True}, "normalizes"),
        ({"treat_whitespace_as_suffix": True}, "does not start words"),
    ],
)
def test_other_kinds_of_sentencepiece_point_to_the_tokenizer_flag(tmp_path, options, cause):
    train(tmp_path, **options)
    with pytest.raises(ConfigError, match=f"{cause}.*--tokenizer"):
        load(tmp_path)


def test_configs_rename_add_and_mark_tokens(tmp_path):
    size = train(tmp_path, user_defined_symbols=["[UNUSED]", "<|user|>"]).vocab_size()
    config = {"added_tokens_decoder": {"3": {"content": "<|end|>", "special": True}}, "eos_token": "<|end|>"}
    config |= {"additional_special_tokens": ["<|user|>", {"content": "<|tool|>"}], "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|tool|>": size, "<plain>": size + 2}))
    tokenizer = load(tmp_path)
    assert tokenizer.encode("<|user|><|tool|><plain><|end|>", add_special_tokens=True) == [4, size, size + 2, 3]
    assert (tokenizer.control_ids, tokenizer.end_ids) == ({0, 1, 2, 3, 4, size}, {2, 3})


@pytest.mark.parametrize("name", ["tokenizer.model", "tiktoken.model", "cl100k_base.tiktoken"])
def test_an_unknown_tiktoken_files_pattern_is_not_guessed(tmp_path, name):
    (tmp_path / name).write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(RANKS)))
    with pytest.raises(ConfigError, match=r"does not say how text is cut.*--tokenizer"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tekken.json", "tokenizer.model", "tiktoken.model"])
def test_a_git_lfs_pointer_says_to_download_the_file(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 587404\n")
    with pytest.raises(ConfigError, match=f"{name} cannot be read.*Git LFS"):
        load(tmp_path)


def test_a_model_with_a_tokenizer_json_imports_no_other_reader():
    program = (
        "import sys; from tokenway.gateway.text.loading.folders import load_model_text; load_model_text(sys.argv[1]);"
        "print(sys.modules.keys() & {'sentencepiece', 'google.protobuf', 'transformers', 'huggingface_hub'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tokenizer_folder()], text=True) == "set()\n"
