import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.model_text import ModelText
from tokenway.gateway.text.tokens import tokenizer as tokenizer_module
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

FRAGMENTS = ["the", " cat", " ", "  ", "\n", "\n\n", "12", "é", "你好", "🦙", "\t", "<", ">", "\x00", "\xad"]
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|im_"]
# The test model has no token for some control bytes and the highest planes, and "▁" is SentencePiece's space.
letters = st.characters(codec="utf-8", max_codepoint=0x3FFFF, exclude_categories=["Cc", "Cs"], exclude_characters="▁")
plain = st.lists(st.sampled_from(FRAGMENTS) | st.text(letters, max_size=3)).map("".join)
mixed = st.lists(st.sampled_from(FRAGMENTS + CONTROLS)).map("".join)


def load(folder):
    return Tokenizer(load_model_text(str(folder)))


@given(mixed | plain)
def test_ids_equal_those_of_transformers(tokenizer, theirs, text):
    assert tokenizer.encode(text) == theirs.encode(text, add_special_tokens=False)


@given(plain)
def test_a_raw_prompt_gets_the_models_bos(tokenizer, theirs, text):
    assert tokenizer.encode(text, add_special_tokens=True) == theirs.encode(text)


def test_a_prompt_that_has_its_bos_gets_no_second(sentencepiece_folder):
    tokenizer = load(sentencepiece_folder)
    assert tokenizer.encode("the cat", add_special_tokens=True).count(1) == 1
    assert tokenizer.encode("<s>the cat", add_special_tokens=True).count(1) == 1


@given(mixed | plain)
def test_token_bytes_spell_the_text(tokenizer, text):
    ids = tokenizer.encode_plain(text)
    assert tokenizer.spell(ids) == text.encode()
    assert tokenizer.control_ids.isdisjoint(ids)


@given(mixed)
def test_masked_control_tokens_stay_text(tokenizer, text):
    end = tokenizer.special_tokens["eos_token"]
    ids = tokenizer.encode(end + tokenizer.controls.mask(text) + end)
    assert ids == [*tokenizer.end_ids, *tokenizer.encode_plain(text), *tokenizer.end_ids]


def test_an_id_beyond_the_vocabulary_has_no_bytes(tokenizer):
    assert [tokenizer.token_bytes(tokenizer.size + i) for i in (0, 1, 10**6)] == [b""] * 3


def test_part_of_a_character_is_named_by_its_bytes(tokenizer):
    name, data = tokenizer.labels[tokenizer.encode_plain("🦙")[-1]]
    assert (name, list(data)) == ("bytes:\\x99", [0x99])


def test_ids_stay_right_while_the_cache_turns_over(folder, theirs, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "CACHE_CHARACTERS", 1000)
    tokenizer = load(folder)
    for text in [f"the cat {i % 13}" for i in range(100)]:
        assert tokenizer.encode(text, cache_salt="a") == theirs.encode(text, add_special_tokens=False)
    assert 0 < len(tokenizer._recent) + len(tokenizer._older) < 13


def test_a_text_is_remembered_only_for_its_own_salt(folder, monkeypatch):
    tokenizer, tokenized = load(folder), []
    monkeypatch.setattr(tokenizer, "_encode_uncached", lambda text: tokenized.append(text) or [5])
    for salt in ("a", "a", "b", None, None):
        tokenizer.encode("the cat", cache_salt=salt)
    assert len(tokenized) == 4


@given(st.lists(st.sampled_from(["<l>", "<r>", " ", "\n", "a"])).map("".join))
def test_control_tokens_that_swallow_spaces_do_so(text):
    def library():
        made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(" \na")}, []))
        made.add_special_tokens([tokenizers.AddedToken("<l>", lstrip=True), tokenizers.AddedToken("<r>", rstrip=True)])
        return made

    ours = Tokenizer(ModelText(tokenizer=library(), end_ids=frozenset(), special_tokens={}, templates={}))
    assert ours.encode(text) == library().encode(text).ids


def test_a_vocabulary_that_can_build_a_control_token_from_text_does_not():
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    library.add_special_tokens(["</s>"])
    tokenizer = Tokenizer(ModelText(tokenizer=library, end_ids=frozenset({1}), special_tokens={}, templates={}))
    assert tokenizer.encode(tokenizer.controls.mask("a</s>") + "</s>") == [6, 2, 3, 4, 5, 1]


@pytest.mark.parametrize("legacy", [False, True])
def test_an_old_llama_tokenizer_file_is_read_as_transformers_reads_it(sentencepiece_folder, tmp_path, legacy):
    from transformers import AutoTokenizer

    def edit(name, **changes):
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | changes))

    shutil.copytree(sentencepiece_folder, tmp_path, dirs_exist_ok=True)
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    edit("tokenizer.json", pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})
    edit("tokenizer_config.json", legacy=legacy)
    tokenizer, theirs = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("<s>the cat</s> sat", " the cat", "a</s>\nb"):
        assert tokenizer.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert tokenizer.spell(tokenizer.encode_plain("the cat")) == b"the cat"


def test_a_folder_without_a_tokenizer_names_the_remedy(tmp_path):
    with pytest.raises(ConfigError, match="--tokenizer"):
        load(tmp_path)
