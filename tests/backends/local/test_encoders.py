"""Tiny models with random weights, saved and run by sentence-transformers, against the same through `tokenway.load`."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tokenway

pytestmark = pytest.mark.slow

WORDS = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefgh"]
TEXTS = ["a b c d e f g h a b", "h g f e d c b", "c", "d a d a", "e A e"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 48, "max_position_embeddings": 40, "pad_token_id": 1, "initializer_range": 0.2}
SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 2}
ARCHITECTURES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "deberta-v2": {"pooler_hidden_size": 32},
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
    "t5": {"d_kv": 8, "d_ff": 48},
    "convbert": {"embedding_size": 32},  # padding leaks into its convolutions
}


def save(folder, architecture="bert", auto_class=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    fields = SIZES | SPECIAL_IDS | ARCHITECTURES[architecture] | changes
    auto_class.from_config(transformers.AutoConfig.for_model(architecture, **fields)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    has_types = architecture in ("bert", "deberta-v2")
    pair = "<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", model_input_names=inputs
    ).save_pretrained(folder)
    return str(folder)


def save_pipeline(folder, *steps, architecture="bert"):
    network = modules.Transformer(save(folder / "plain", architecture))
    SentenceTransformer(modules=[network, *steps], device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def save_classifier(folder, architecture="bert", **changes):
    return save(folder, architecture, transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | changes)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def load(folder, **options):
    return tokenway.load(folder, **{"device": "cpu"} | options)


def assert_same_vectors(folder, **options):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1)
    with load(folder, **options) as model:
        np.testing.assert_allclose([item.embedding for item in model.embed(TEXTS).data], expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_embeds_as_it_does_alone(tmp_path, architecture, caplog):
    assert_same_vectors(save_pipeline(tmp_path, modules.Pooling(32), architecture=architecture))
    assert ("inputs take turns" in caplog.text) == (architecture == "convbert")


def test_every_pooling_and_the_layers_after_it_are_the_models_own(tmp_path):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES[::-1])
    layers = [modules.Dense(6 * 32, 16), modules.LayerNorm(16), modules.Dense(16, 8, False, None), modules.Normalize()]
    torch.nn.init.normal_(layers[1].norm.weight)
    assert_same_vectors(save_pipeline(tmp_path, pooling, *layers))


def test_the_files_of_older_versions_are_read(tmp_path):
    save_pipeline(tmp_path, modules.Pooling(32))
    flags = {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
    edit(tmp_path / "1_Pooling/config.json", lambda _: flags)
    edit(tmp_path / "sentence_bert_config.json", lambda _: {"max_seq_length": 20, "do_lower_case": True})
    assert_same_vectors(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "auto_class"), [("bert", "AutoModelForMaskedLM"), ("qwen3", "AutoModelForCausalLM")]
)
def test_a_model_that_names_no_pooling_embeds_when_told_to(tmp_path, architecture, auto_class):
    assert_same_vectors(save(tmp_path, architecture, getattr(transformers, auto_class)), embeddings=True)


def test_the_context_ends_with_the_positions_that_roberta_has_left(tmp_path):
    with load(save_pipeline(tmp_path, modules.Pooling(32), architecture="xlm-roberta")) as model:
        assert model.embed("a " * 36).usage.prompt_tokens == 38
        with pytest.raises(tokenway.InvalidRequestError, match="is 38 tokens"):
            model.embed("a " * 37)


def assert_same_scores(folder, **options):
    expected = CrossEncoder(str(folder), device="cpu").predict([("a b", text) for text in TEXTS], batch_size=1)
    with load(folder, **options) as model:
        results = sorted(model.rerank("a b", TEXTS).results, key=lambda result: result.index)
    np.testing.assert_allclose([result.relevance_score for result in results], expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "deberta-v2", "modernbert", "qwen3"])
def test_each_architecture_reranks_as_it_does_alone(tmp_path, architecture):
    assert_same_scores(save_classifier(tmp_path, architecture))


def test_a_cross_encoder_keeps_the_activation_that_it_was_saved_with(tmp_path):
    model = CrossEncoder(save_classifier(tmp_path / "plain"), activation_fn=torch.nn.Tanh(), device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    assert_same_scores(tmp_path)


def test_the_weights_say_what_the_model_is_when_the_tokenizer_is_anothers(tmp_path):
    assert_same_scores(save_classifier(tmp_path / "weights"), tokenizer=save(tmp_path / "other"))


def with_other_step(folder):
    save_pipeline(folder, modules.Pooling(32))
    edit(folder / "modules.json", lambda steps: [steps[0], steps[1] | {"type": "pylate.models.Dense.Dense"}])


def without_pooling_folder(folder):
    save_pipeline(folder, modules.Pooling(32))
    (folder / "1_Pooling/config.json").unlink()


def with_template(folder):
    save_classifier(folder, "qwen3")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


def without_head(folder):
    save(folder, num_labels=1)
    edit(folder / "config.json", lambda config: config | {"architectures": ["BertForSequenceClassification"]})


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (save, {}, r"an encoder \(BertModel\).*--embeddings"),
        (lambda folder: save_pipeline(folder, modules.Pooling(32)), {"embeddings": False}, "an encoder"),
        (lambda folder: save(folder, "t5"), {}, "an encoder-decoder model"),
        (lambda folder: save(folder, "bert", transformers.AutoModelForTokenClassification), {}, "labels its input"),
        (lambda folder: save_classifier(folder, num_labels=3), {}, "classifier with 3 labels"),
        (save_classifier, {"backend": "llama-cpp", "device": None}, "cross-encoder, which llama-cpp cannot"),
        (lambda folder: save_classifier(folder, sentence_transformers={"activation_fn": "own.Own"}), {}, "through Own"),
        (save, {"embeddings": True, "options": {"context_length": 41}}, "allows 40 at most"),
        (with_other_step, {}, "the step pylate.models.Dense.Dense"),
        (without_pooling_folder, {}, "pooling step is missing"),
        (with_template, {}, "chat template"),
        (without_head, {}, "lacks the weights classifier"),
    ],
)
def test_a_model_that_cannot_be_served_gets_its_cause_in_one_line(tmp_path, make, options, cause):
    make(tmp_path)
    with pytest.raises(tokenway.ConfigError, match=f"^[^\n]*{cause}[^\n]*$"):
        load(tmp_path, **options)
