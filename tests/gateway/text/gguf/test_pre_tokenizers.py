"""Each name that `tokenizer.ggml.pre` can hold, against llama.cpp itself."""

import re
from functools import cache

import pytest
from tokenizers import pre_tokenizers

from tests.gateway.text.gguf.writing import AWKWARD, BYTES, CONTROL, llama_cpps, write_gguf
from tests.support.engines import converter
from tokenway.gateway.text.loading.gguf import read_model_text
from tokenway.gateway.text.loading.splitting import REFUSED, SPLITTINGS

TEXTS = (
    AWKWARD,
    AWKWARD.replace("camelCase, HTTPServer", "We've (two|three)"),
    "한국어 ไทย ㄅㄆ 中文text…“да”。 a_b `c` ~ 12,3456.7 x1 IMGIMGABZ <sentinel:1>",
    f"a{' ' * 11}b;\n\n\nc \n \nd;/\n/e",
)
# llama.cpp approximates these models' patterns and never cuts at a change of case. The gateway has the real ones.
CUT_AT_CASE = {"kimi-k2", "youtu", "tiny_aya", "cohere2moe"}


@cache
def joins_everything(byte_level):
    """A vocabulary in which any short stretch of TEXTS is one token, so that the ids show where they were cut."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [to_bytes.pre_tokenize_str(text)[0][0] if byte_level else text.replace(" ", "▁") for text in TEXTS]
    stretches = {text[start : start + n] for text in spelled for start in range(len(text)) for n in range(2, 21)}
    words = sorted((word for word in stretches if len(word) > 1), key=lambda word: (len(word), word))
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    letters = BYTES if byte_level else sorted(set("".join(spelled)))
    return {"tokens": letters + words, "merges": merges}


def words_of(tmp_path, pre, text):
    cuts = read_model_text(write_gguf(tmp_path / "m.gguf", pre=pre)).tokenizer.pre_tokenizer.pre_tokenize_str(text)
    return [text[start:end] for _, (start, end) in cuts]


@pytest.mark.slow
def test_every_name_in_llama_cpps_source_is_built_or_refused_with_a_reason():
    source = (converter().parent / "src/llama-vocab.cpp").read_text()
    assert set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) == SPLITTINGS.keys() | REFUSED.keys()
    assert REFUSED.keys() == {"default", "whitespace"}


@pytest.mark.slow
@pytest.mark.parametrize("pre", sorted(SPLITTINGS.keys() - {"smollm"}))
def test_every_pre_tokenizer_cuts_where_llama_cpp_does(tmp_path, pre):
    path = write_gguf(tmp_path / "m.gguf", pre=pre, bos_token_id=0, **joins_everything(SPLITTINGS[pre].byte_level))
    tokenizer, theirs = read_model_text(path).tokenizer, llama_cpps(path)
    for text in TEXTS[1:] if pre in CUT_AT_CASE else TEXTS:
        expected = theirs.tokenize(text.encode(), True, False)
        assert tokenizer.encode(text).tokens == [tokenizer.id_to_token(i) for i in expected]


@pytest.mark.slow
@pytest.mark.parametrize("pre", sorted(SPLITTINGS.keys() - {"kimi-k2"}))
def test_every_pre_tokenizer_frames_and_merges_as_llama_cpp_does(tmp_path, pre):
    """No merge makes "cd", so it is one token only where whole words are looked up."""
    fields = {"tokens": [*BYTES, "ab", "cd"], "bos_token_id": 0, "add_bos_token": False}
    path = write_gguf(tmp_path / "m.gguf", pre=pre, **fields)
    assert read_model_text(path).tokenizer.encode("cd").ids == llama_cpps(path).tokenize(b"cd", True, False)


@pytest.mark.parametrize("pre", sorted(CUT_AT_CASE))
def test_words_are_cut_at_a_change_of_case_where_the_models_own_pattern_says_so(tmp_path, pre):
    assert words_of(tmp_path, pre, "camelCase даНет") == ["camel", "Case", " да", "Нет"]


def test_a_kimi_file_needs_no_merges(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", pre="kimi-k2", tokens=[*BYTES, "bc", "ab"], merges=None)
    assert read_model_text(path).tokenizer.encode("abcab").tokens == ["a", "bc", "ab"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pre", "name", "mask"), [("jina-v2-code", "m", "<mask>"), ("modern-bert", "Modern-BERT", "[MASK]")]
)
def test_a_mask_token_swallows_the_space_before_it_as_in_llama_cpp(tmp_path, pre, name, mask):
    path = write_gguf(tmp_path / "m.gguf", pre=pre, extra=[(mask, CONTROL)], metadata={"general.name": name})
    text = f"ab {mask}"
    assert read_model_text(path).tokenizer.encode(text).ids == llama_cpps(path).tokenize(text.encode(), False, True)
    assert read_model_text(path).tokenizer.encode(text).tokens == ["ab", f" {mask}"]
