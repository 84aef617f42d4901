"""Templates, sampling defaults and the response template, from the files beside a tokenizer."""

import json
from codecs import BOM_UTF8

import pytest
from tokenizers import Tokenizer, models

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.folders import load_model_text

INLINE = {"chat_template": [{"name": "default", "template": "inline"}, {"name": "tool_use", "template": "old tools"}]}
TOOLS = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def load(tmp_path):
    """Loads a folder with these files: bytes as they are, and anything else as JSON."""

    def load(files):
        Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return load_model_text(str(tmp_path))

    return load


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"default": "inline", "tool_use": "old tools"}),
        ({TOOLS: b"tools"}, {"default": "inline", "tool_use": "tools"}),
        ({"chat_template.jinja": b"jinja"}, {"default": "jinja"}),
        ({"chat_template.jinja": b"jinja", TOOLS: b"tools"}, {"default": "jinja", "tool_use": "tools"}),
        ({"chat_template.json": {"chat_template": "json"}}, {"default": "json"}),
        ({"chat_template.json": {"chat_template": "json"}, "chat_template.jinja": b"jinja"}, {"default": "json"}),
    ],
)
def test_template_files_come_before_the_config(load, files, expected):
    assert load({"tokenizer_config.json": INLINE, **files}).templates == expected


def test_of_two_template_files_the_one_that_transformers_takes_is_taken(load, tmp_path):
    from transformers import ProcessorMixin

    text = load({"chat_template.json": {"chat_template": "json"}, "chat_template.jinja": b"jinja"})
    assert text.templates["default"] == ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]


def test_a_bom_and_crlf_change_no_template(load):
    files = {"chat_template.json": BOM_UTF8 + b'{\r\n"chat_template": "a\\nb"}\r\n', TOOLS: BOM_UTF8 + b"c\r\nd"}
    assert load(files).templates == {"default": "a\nb", "tool_use": "c\nd"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.json", b'{"chat_template": "cut sh'),
        ("chat_template.json", {"chat_template": 7}),
        ("chat_template.jinja", "é".encode("utf-16")),
        ("tokenizer_config.json", []),
        ("tokenizer_config.json", {"chat_template": [{"name": "default"}]}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"one": {"content": "a"}}}),
        ("tokenizer_config.json", {"eos_token": {}}),
        ("generation_config.json", {"eos_token_id": "</s>"}),
    ],
)
def test_a_bad_file_is_named_in_one_line_with_the_remedy(load, name, content):
    with pytest.raises(ConfigError, match=rf"\A.*{name} cannot be.*download it again.*\Z"):
        load({name: content})


def test_a_config_may_hold_infinity_as_transformers_writes_it(load):
    assert load({"config.json": {"time_step_limit": [0.0, float("inf")], "eos_token_id": 0}}).end_ids == {0}


ALL_SETTINGS = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0, "repetition_penalty": 1.05}
ALL_SETTINGS |= {"presence_penalty": 1.5, "frequency_penalty": -0.5}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"do_sample": True, "max_length": 20}, {}),
        (ALL_SETTINGS, ALL_SETTINGS),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"temperature": "0.7", "top_p": None, "top_k": 2.5, "min_p": True, "do_sample": 0}, {}),
        ({"temperature": float("nan"), "top_k": float("inf"), "top_p": [1]}, {}),
    ],
)
def test_sampling_defaults_are_only_what_the_file_states(load, config, expected):
    assert load({"generation_config.json": config}).sampling_defaults == expected
