"""Real tekken.json, SentencePiece and tiktoken files give the ids of their publishers' own code."""

import json
import random
import re
import shutil
from codecs import BOM_UTF8
from pathlib import Path

import pytest

from tests.support.published_files import packages, run_reference
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.formats.template import ChatTemplate
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

# Each one's reader in references.py, its place in the packages, and its name in a model's folder.
FILES = {
    "tekken": ("mistral", "mistral_common/data/tekken_240911.json", "tekken.json"),
    "mistral-v1": ("mistral", "mistral_common/data/tokenizer.model.v1", "tokenizer.model"),
    "mistral-v3": ("mistral", "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "mistral-v7": ("mistral", "mistral_common/data/mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
    "llama3": ("llama", "llama_models/llama3/tokenizer.model", "tokenizer.model"),
    "llama4": ("llama", "llama_models/llama4/tokenizer.model", "tokenizer.model"),
    "qwen": ("qwen", "dashscope/resources/qwen.tiktoken", "qwen.tiktoken"),
    # No package holds Kimi's file, so another vocabulary that is rich in Chinese stands in for it.
    "kimi": ("kimi", "dashscope/resources/qwen.tiktoken", "tiktoken.model"),
}
FRAGMENTS = [
    *"aZé1.,!?'/<>_-\n\r\t\0 \u00a0\u3000\u0085\ufeff▁½٣ſİ々",
    *["  ", " " * 15, " " * 37, "\r\n", "\n\n\n", "'s", "'LL", "camelCase", "HTTPServer", " the", "1234567", "e\u0301"],
    *["你好，世界", "かな", "한국어", "ไทย", "हिन्दी", "даНет", "👩‍👩‍👧", "\U0002a6d6", "=" * 70, "aaaaaaa", "<0x41>"],
    *["[REF]", "[REFERENCE_DOC_1]", "[INST]", "</s>", "<unk>", "<|eot_id|>", "<|im_end|>"],
]
DRAW = random.Random(0)
TEXTS = ["", *FRAGMENTS, *("".join(DRAW.choices(FRAGMENTS, k=DRAW.randint(2, 12))) for _ in range(1500))]
CHAT = [
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": "Another,\n  please: 你好"},
]


def folder_with(name, folder, config=None):
    _, source, target = FILES[name]
    shutil.copy(packages() / source, folder / target)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    return Tokenizer(load_model_text(str(folder)))


def typed_ids(tokenizer, text):
    return tokenizer.encode(tokenizer.controls.mask(text), add_special_tokens=True)


@pytest.fixture(scope="module")
def references():
    files = {name: (reader, str(packages() / source)) for name, (reader, source, _) in FILES.items()}
    return run_reference(Path(__file__).with_name("references.py"), {"files": files, "texts": TEXTS, "chat": CHAT})


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"kimi"}))
def test_a_lone_file_gives_its_publishers_ids(tmp_path, references, name):
    tokenizer, theirs = load(folder_with(name, tmp_path)), references[name]
    for text, ids in zip(TEXTS, theirs["ids"], strict=True):
        assert typed_ids(tokenizer, text) == ids, text
    assert tokenizer.size == theirs["size"]
    assert {text: i for i, text in tokenizer.controls.text_of.items()} == theirs["controls"]
    assert tokenizer.end_ids == set(theirs["end_ids"])
    assert tokenizer.spell(tokenizer.encode_plain("a  [REF]\n你好 👩")) == "a  [REF]\n你好 👩".encode()


def test_kimis_file_is_known_by_its_config_and_cut_by_its_own_pattern(tmp_path, references):
    added = {"151643": ("[BOS]", True), "151644": ("[EOS]", True), "151645": ("<|im_end|>", True)}
    added["151650"] = ("<think>", False)
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {i: {"content": text, "special": special} for i, (text, special) in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    tokenizer = load(folder_with("kimi", tmp_path, config))
    for text, ids in zip(TEXTS, references["kimi"]["ids"], strict=True):
        assert typed_ids(tokenizer, text) == ids, text
    assert tokenizer.encode("[BOS]<think><|reserved_token_151646|>") == [151643, 151650, 151646]
    assert (tokenizer.size, tokenizer.end_ids) == (151643 + 256, {151644, 151645})
    assert 151650 not in tokenizer.control_ids


@pytest.mark.parametrize("name", ["tekken", "mistral-v3", "mistral-v7"])
def test_the_manuals_template_gives_mistrals_ids_for_a_chat(tmp_path, references, name):
    page = (Path(__file__).parents[4] / "docs/tokenizers.md").read_text()
    template = ChatTemplate(re.search(r"```jinja\n(.*?)```", page, re.DOTALL)[1])
    tokenizer = load(folder_with(name, tmp_path))
    assert tokenizer.encode(template.render({"messages": CHAT, **tokenizer.special_tokens})) == references[name]["chat"]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_file_with_a_llama_config_gives_transformers_ids(tmp_path, legacy, model_type):
    from transformers import AutoTokenizer

    added = {"32000": {"content": "<|im_end|>", "special": True}, "32001": {"content": "<tool>", "special": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    config |= {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = load(folder_with("mistral-v1", tmp_path, config))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in ["[INST] Hi [/INST] Yes</s>[INST] a<|im_end|>\nb <tool>c", " led by a space", "é 你好  1234\n"]:
        assert tokenizer.encode(text, add_special_tokens=True) == theirs.encode(text)
    assert tokenizer.end_ids == {2, 32000}


def test_a_bom_and_crlf_in_a_tiktoken_file_change_nothing(tmp_path, references):
    path = folder_with("llama3", tmp_path) / "tokenizer.model"
    path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert typed_ids(load(tmp_path), TEXTS[-1]) == references["llama3"]["ids"][-1]


@pytest.mark.parametrize("name", ["tekken", "mistral-v3", "llama3"])
def test_a_file_cut_short_is_refused_in_one_line(tmp_path, name):
    path = folder_with(name, tmp_path) / FILES[name][2]
    whole = path.read_bytes()
    for length in (0, 1, 1000, len(whole) // 2, len(whole) - 20):
        path.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=r"\A.*(download it again|--tokenizer).*\Z"):
            load(tmp_path)
