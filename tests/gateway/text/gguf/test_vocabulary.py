import llama_cpp
import pytest

from tests.gateway.text.gguf.writing import AWKWARD, CONTROL, NORMAL, UNUSED, USER_DEFINED, llama_cpps, write_gguf
from tests.support.engines import converter, gguf_file, tokenizer_folder
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.folders import load_model_text
from tokenway.gateway.text.loading.gguf import read_model_text
from tokenway.gateway.text.tokens import tokenizer as gateway


def vocabulary_file(name):
    return converter().parent / "models" / f"ggml-vocab-{name}.gguf"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"],
        *["mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"],
    ],
)
def test_real_vocabularies_give_the_ids_of_llama_cpps_test_vectors(name):
    path = vocabulary_file(name)
    tokenizer = read_model_text(path).tokenizer
    if name == "qwen35":  # its vectors have decomposed accents, which transformers composes and llama.cpp does not
        assert tokenizer.encode("e\u0301").ids == tokenizer.encode("\u00e9").ids
        tokenizer.normalizer = None
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n"), lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(number) for number in line.split()], text
        assert tokenizer.decode(ids) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_sentencepiece_treats_space_after_control_tokens_as_llama_cpp_does(name):
    path = vocabulary_file(name)
    text = f"[INST] {AWKWARD}</s>\n<s>[INST]<|user|>\n Hi<|end|>\n"
    ids = gateway.Tokenizer(read_model_text(path)).encode(text, add_special_tokens=True)
    assert ids == llama_cpps(path).tokenize(text.encode(), True, True)


@pytest.mark.slow
def test_the_test_models_gguf_says_what_its_hub_files_say():
    converted, original = read_model_text(gguf_file()), load_model_text(str(tokenizer_folder()))
    assert converted.templates == original.templates
    assert converted.special_tokens == original.special_tokens
    assert converted.end_ids >= original.end_ids
    ours, theirs = gateway.Tokenizer(converted), gateway.Tokenizer(original)
    text = f"<|im_start|>user\n{AWKWARD}<|im_end|>"
    assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_special_tokens=True)
    assert (ours.size, ours.control_ids) == (theirs.size, theirs.control_ids)
    assert ours.spell(range(ours.size)) == theirs.spell(range(ours.size))


@pytest.mark.slow
@pytest.mark.parametrize(
    "controls",
    [
        "<|eot_id|> <|eom_id|> <|end_of_text|> <|start_header_id|>",
        "<|im_start|> <|im_end|> <|endoftext|> <|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|>",
        "<|user|> <|end|> </s>",
        "<|start|> <|end|> <|return|> <|call|>",
        "<eos> <turn|> <|tool_response> </s>",
    ],
)
def test_a_turn_ends_at_the_ids_where_llama_cpp_ends_it(tmp_path, controls):
    extra = [(text, CONTROL) for text in ["<own>", *controls.split()]]
    path = write_gguf(tmp_path / "m.gguf", extra=extra, eos_token_id=257)
    model = llama_cpps(path)
    expected = {i for i in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model.vocab, i)}
    assert read_model_text(path).end_ids == expected


def test_tokens_keep_their_roles(tmp_path):
    extra = [("<b>", CONTROL), ("<|im_end|>", NORMAL), ("<think>", USER_DEFINED), ("</s>", NORMAL), ("[PAD9]", UNUSED)]
    templates = {"default": "one", "tool_use": "two"}
    framing = {"bos_token_id": 257, "eos_token_id": 258, "add_bos_token": True, "add_eos_token": True}
    text = read_model_text(write_gguf(tmp_path / "m.gguf", extra=extra, templates=templates, **framing))
    assert text.templates == templates
    assert text.special_tokens == {"bos_token": "<b>", "eos_token": "<|im_end|>"}
    assert text.end_ids == {258}
    tokenizer = gateway.Tokenizer(text)
    assert (tokenizer.size, tokenizer.control_ids) == (261, {257, 258})
    assert tokenizer.encode("ab<think>", add_special_tokens=True) == [257, 256, 259, 258]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "t5"}, "'t5'"),
        ({"pre": "unheard-of"}, "'unheard-of'"),
        ({"pre": None}, "does not say how text is cut"),
        ({"model": "whitespace", "pre": "whitespace"}, "only approximates"),
        ({"merges": None}, "no merges"),
        ({"model": "llama"}, "score"),
        ({"token_type": [NORMAL]}, "type"),
        ({"merges": [1]}, "merges"),
        ({"tokens": ["a", "a"]}, "same text"),
    ],
)
def test_a_vocabulary_that_cannot_be_built_points_to_the_tokenizer_flag(tmp_path, fields, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*--tokenizer"):
        read_model_text(write_gguf(tmp_path / "m.gguf", **fields))


def test_sampling_defaults_are_the_numbers_that_the_publisher_wrote(tmp_path):
    stated = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.05, "min_p": "low", "mirostat": 2}
    path = write_gguf(tmp_path / "m.gguf", metadata={f"general.sampling.{key}": value for key, value in stated.items()})
    defaults = read_model_text(path).sampling_defaults
    assert defaults == {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
    assert type(defaults["top_k"]) is int
    assert read_model_text(write_gguf(tmp_path / "plain.gguf")).sampling_defaults == {}


def test_a_file_cut_short_anywhere_says_so(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    whole = path.read_bytes()
    for length in [*range(4, 200), *range(200, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match="cut short"):
            read_model_text(path)


@pytest.mark.slow
def test_a_file_cut_short_in_its_weights_says_so(tmp_path):
    with gguf_file().open("rb") as whole:
        (tmp_path / "m.gguf").write_bytes(whole.read(4_000_000))
    with pytest.raises(ConfigError, match="cut short"):
        read_model_text(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "not a GGUF"), (b"version https://git-lfs", "Git LFS"), (b"GGUF\0\0\0\3" + bytes(16), "little-endian")],
)
def test_another_kind_of_file_is_named_as_such(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_model_text(tmp_path / "m.gguf")
