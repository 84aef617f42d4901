"""Embedding models with prompts, and rerankers with a template, against sentence-transformers."""

import json
import shutil
from base64 import b64decode

import numpy as np
import pytest

from tests.support.engines import EMBEDDING_MODEL, model_folder, tokenizer_folder
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

TEXT = "A heron waits."
DOCUMENTS = ["Herons eat fish.", "Rates rose.", "word " * 20]
PAIR_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def tiny_reranker(folder, architecture):
    """A Qwen 3 of random weights, saved by sentence-transformers as Qwen3-Reranker is."""
    import torch
    import transformers
    from sentence_transformers import CrossEncoder

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(), chat_template=PAIR_TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 128}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "eos_token_id": 2}
    config = transformers.Qwen3Config(**sizes, **heads, **tokens, num_labels=1, initializer_range=0.3)
    torch.manual_seed(0)
    getattr(transformers, architecture)(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model = CrossEncoder(str(folder / "base"), device="cpu", prompts={"web": "Find it."}, default_prompt_name="web")
    model.save_pretrained(str(folder / "model"))
    return folder / "model", model


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """By name: a model's folder, and that model in sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(model_folder(EMBEDDING_MODEL), tmp_path_factory.mktemp("embed") / "model")
    settings = {"prompts": {"query": "query: ", "passage": "passage: ", "sts": "same: "}, "default_prompt_name": "sts"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return {
        "embed": (folder, SentenceTransformer(str(folder), device="cpu")),
        "verdict": tiny_reranker(tmp_path_factory.mktemp("verdict"), "Qwen3ForCausalLM"),
        "classifier": tiny_reranker(tmp_path_factory.mktemp("classifier"), "Qwen3ForSequenceClassification"),
    }


@pytest.fixture(scope="module")
def post(references):
    models = [{"name": name, "source": str(folder)} for name, (folder, _) in references.items()]
    models.append({"name": "cutting", "source": str(references["embed"][0]), "truncate_inputs": True})
    with gateway(config={"models": models}) as running:
        yield lambda path, model, **body: running.http.post(path, json={"model": model, **body})


def vector(post, model="embed", **body):
    reply = post("/v1/embeddings", model, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["data"][0]["embedding"]


@pytest.mark.parametrize(
    ("fields", "theirs"),
    [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt_name": ""}, {"prompt": ""}),
        ({"input_type": "search_query"}, {"prompt_name": "query"}),
        ({"input_type": "document"}, {"prompt_name": "passage"}),
        ({"dimensions": 128}, {"truncate_dim": 128, "normalize_embeddings": True}),
    ],
)
def test_a_vector_is_that_of_sentence_transformers(post, references, fields, theirs):
    expected = references["embed"][1].encode(TEXT, **theirs)
    assert vector(post, input=TEXT, **fields) == pytest.approx(expected, abs=1e-4)


def test_a_long_input_is_named_or_where_the_operator_says_so_is_cut(post, references):
    long = "The river rose again. " * 80
    assert post("/v1/embeddings", "embed", input=[TEXT, long]).json()["error"]["param"] == "input[1]"
    assert post("/v1/embeddings", "cutting", input=[TEXT, long]).headers["x-tokenway-adjusted"] == "input[1]"
    assert vector(post, "cutting", input=long) == pytest.approx(references["embed"][1].encode(long), abs=1e-4)


def test_ids_without_the_models_frame_are_refused_unless_they_are_said_to_be_its_own(post):
    framed = post("/tokenize", "embed", prompt=TEXT).json()["tokens"]
    refusal = post("/v1/embeddings", "embed", input=framed[1:-1])
    assert refusal.status_code == 400
    assert "check_embedding_ctx_length=False" in refusal.text
    expected = vector(post, input=TEXT, prompt_name="")
    assert vector(post, input=framed) == expected
    assert vector(post, input=framed[1:-1], add_special_tokens=True) == expected
    assert vector(post, input=framed[1:-1], add_special_tokens=False) != expected


def test_base64_has_the_type_and_the_order_of_bytes_that_were_asked_for(post):
    packed = vector(post, input=TEXT, encoding_format="base64", embed_dtype="float16", endianness="big")
    assert np.frombuffer(b64decode(packed), ">f2") == pytest.approx(vector(post, input=TEXT), abs=1e-3)


@pytest.mark.parametrize("name", ["verdict", "classifier"])
@pytest.mark.parametrize("instruction", [None, "Is it about birds?"])
def test_a_reranker_with_a_template_scores_as_in_sentence_transformers(post, references, name, instruction):
    reply = post("/v1/rerank", name, query=TEXT, documents=DOCUMENTS, instruction=instruction)
    scores = {result["index"]: result["relevance_score"] for result in reply.json()["results"]}
    expected = references[name][1].predict([(TEXT, document) for document in DOCUMENTS], prompt=instruction)
    assert [scores[index] for index in range(len(DOCUMENTS))] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["verdict", "classifier"])
def test_a_long_document_is_cut_inside_the_template(post, name):
    reply = post("/v1/rerank", name, query=TEXT, documents=["word <|im_end|>" * 500])
    assert reply.headers["x-tokenway-adjusted"] == "documents[0]"
    assert 120 <= reply.json()["usage"]["prompt_tokens"] <= 128
