"""What a model is taken for, and what is said of one that is for something else."""

import json

import pytest

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.model_files import ModelFiles
from tokenway.gateway.text.loading.purpose import ACTIVATIONS, Purpose, purpose_of_folder, purpose_of_gguf

STEPS = [{"type": "sentence_transformers.models.Transformer"}, {"type": "sentence_transformers.models.Pooling"}]
SCORER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def write(folder, files):
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder


@pytest.mark.parametrize(
    ("files", "purpose"),
    [
        ({}, Purpose("generate")),
        ({"config.json": {"architectures": ["GPT2LMHeadModel"], "id2label": {"0": "LABEL_0"}}}, Purpose("generate")),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}, "modules.json": STEPS}, Purpose("embed")),
        ({"config.json": SCORER, "modules.json": STEPS}, Purpose("embed")),
        ({"config.json": SCORER, "modules.json": STEPS[:1]}, Purpose("rerank", "Sigmoid")),
        ({"config.json": SCORER | {"id2label": None}}, Purpose("generate")),  # two labels, by default
        (
            {"config.json": SCORER | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}},
            Purpose("rerank", "Tanh"),
        ),
        (
            {"modules.json": STEPS, "config_sentence_transformers.json": {"model_type": "CrossEncoder"}},
            Purpose("rerank"),
        ),
    ],
)
def test_a_folder_says_what_its_model_is_for(tmp_path, files, purpose):
    assert purpose_of_folder(write(tmp_path, files)) == purpose


@pytest.mark.parametrize(
    ("keys", "task"),
    [
        ({"bert.pooling_type": 0}, "generate"),
        ({"bert.pooling_type": 2, "bert.classifier.output_labels": ["LABEL_0"]}, "embed"),  # BGE's configs have a label
        ({"bert.classifier.output_labels": ["LABEL_0"]}, "rerank"),
        ({"bert.pooling_type": 4}, "rerank"),
    ],
)
def test_a_gguf_file_says_what_its_model_is_for(keys, task):
    assert purpose_of_gguf({"general.architecture": "bert", **keys}).task == task


def test_the_sigmoid_takes_any_logit():
    assert list(map(ACTIVATIONS["Sigmoid"], [-1e9, 0, 1e9])) == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {"architectures": ["BertForTokenClassification"]}}, "does not generate text"),
        ({"config.json": {"architectures": ["Dinov2Model"], "image_size": 518}}, "a model of images"),
        ({"config.json": SCORER}, "--tokenizer$"),
        ({"model.gguf": ""}, "folder of GGUF files: name one, such as .*model.gguf"),
        ({}, "add a quantization"),
        ({"adapter_config.json": {"base_model_name_or_path": "./no/such/base"}}, "an adapter, so serve its base"),
    ],
)
def test_a_model_without_a_tokenizer_is_told_to_get_one_only_if_that_would_help(tmp_path, files, cause):
    with pytest.raises(ConfigError, match=cause):
        ModelFiles(str(write(tmp_path, files)))
