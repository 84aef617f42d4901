"""Real embedding models and a real cross-encoder behind `tokenway serve`, against sentence-transformers."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tokenway
from tests.support.engines import EMBEDDING_MODEL, RERANK_MODEL, VLLM_ENVIRONMENT, gguf_file, model_folder, vllm_python
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
LONG = " ".join(f"Berlin's district number {number} is unglamorous." for number in range(80))
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Naïve CAFÉS in 柏林 🙂 and Ελλάδα\x00, with a typed [SEP] and ##ing",
    "  spaces\taround\n",
    "",
    LONG[:900],
]
RERANKERS = ["rerank", "rerank-vllm"]


@pytest.fixture(scope="module")
def running():
    """No entry says what kind of model it is."""
    vllm = {"python": str(vllm_python()), "dtype": "float32", "args": "--enforce-eager"}
    models = [
        {"name": "embed", "source": EMBEDDING_MODEL, "aliases": [EMBEDDING_MODEL]},
        {"name": "embed-gguf", "source": str(gguf_file("f32", EMBEDDING_MODEL))},
        {"name": "rerank", "source": RERANK_MODEL, "aliases": [RERANK_MODEL]},
        {
            "name": "rerank-vllm",
            "source": str(model_folder(RERANK_MODEL)),
            "replicas": [{"backend": "vllm", "options": vllm}],
        },
    ]
    with gateway(config={"models": models}, env={**os.environ, **VLLM_ENVIRONMENT}) as running:
        yield running


@cache
def embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model_folder(EMBEDDING_MODEL)), device="cpu")


@cache
def cross_encoder():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model_folder(RERANK_MODEL)), device="cpu")


def post(running, path, **body):
    response = running.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def vectors(running, model, texts, **fields):
    return [
        item["embedding"] for item in post(running, "/v1/embeddings", model=model, input=texts, **fields).json()["data"]
    ]


def rerank(running, model="rerank", query=QUERY, documents=TEXTS, path="/v1/rerank", **fields):
    return post(running, path, model=model, query=query, documents=documents, **fields)


def scores(response):
    return [result["relevance_score"] for result in sorted(response.json()["results"], key=lambda it: it["index"])]


# llama.cpp approximates GELU.
@pytest.mark.parametrize(("model", "tolerance"), [("embed", 1e-4), ("embed-gguf", 1e-3)])
def test_vectors_are_those_of_sentence_transformers(running, model, tolerance):
    np.testing.assert_allclose(vectors(running, model, TEXTS), embedder().encode(TEXTS), atol=tolerance)


def test_a_gguf_file_gives_the_ids_of_the_original_tokenizer(running):
    for text in TEXTS:
        ids = post(running, "/tokenize", model="embed-gguf", prompt=text).json()["tokens"]
        assert ids == embedder().tokenizer(text)["input_ids"]


def test_a_long_input_is_cut_only_when_the_client_asks(running):
    refusal = running.http.post("/v1/embeddings", json={"model": "embed", "input": LONG}).json()["error"]
    assert (refusal["code"], "is 256 tokens" in refusal["message"]) == ("context_length_exceeded", True)
    texts = [LONG * 200, QUERY]
    cut = vectors(running, "embed", texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(cut, embedder().encode([LONG, QUERY]), atol=1e-4)
    assert vectors(running, "embed", QUERY, truncate_prompt_tokens=5) == vectors(running, "embed", "How many people")


@pytest.mark.parametrize("model", RERANKERS)
def test_scores_are_those_of_sentence_transformers(running, model):
    response = rerank(running, model)
    pairs = [(QUERY, text) for text in TEXTS]
    np.testing.assert_allclose(scores(response), cross_encoder().predict(pairs), atol=1e-4)
    assert response.json()["usage"]["total_tokens"] == sum(map(len, cross_encoder().tokenizer(pairs)["input_ids"]))
    assert "x-tokenway-adjusted" not in response.headers
    assert "tokenized a query" not in running.output


@pytest.mark.parametrize("model", RERANKERS)
@pytest.mark.parametrize(
    ("query", "document", "adjusted"),
    [(QUERY, LONG, "documents[0]"), (LONG, QUERY, "query"), (LONG[:2000], LONG[:1900], "query, documents[0]")],
    ids=["document", "query", "both"],
)
def test_a_pair_that_is_too_long_is_cut_openly_as_sentence_transformers_cuts_it(
    running, model, query, document, adjusted
):
    response = rerank(running, model, query, [document])
    np.testing.assert_allclose(scores(response), cross_encoder().predict([(query, document)]), atol=1e-4)
    assert (response.json()["usage"]["total_tokens"], response.headers["x-tokenway-adjusted"]) == (512, adjusted)


@pytest.mark.parametrize(
    ("fields", "query", "document"),
    [
        ({"max_tokens_per_doc": 2}, QUERY, "Berlin'"),
        ({"max_tokens_per_query": 2, "max_tokens_per_doc": 1}, "How many", "Berlin"),
        ({"truncate_prompt_tokens": 9}, "How many people", "Berlin's"),
    ],
)
def test_a_cut_that_the_client_asks_for_is_no_adjustment(running, fields, query, document):
    response = rerank(running, documents=[LONG * 200], **fields)
    assert scores(response) == scores(rerank(running, query=query, documents=[document]))
    assert "x-tokenway-adjusted" not in response.headers


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_the_best_documents_come_first_with_their_text(running, path):
    results = rerank(running, documents=[TEXTS[0], {"text": TEXTS[1]}, "Cats"], top_n=2, path=path).json()["results"]
    assert [(it["index"], it["document"]) for it in results] == [(1, {"text": TEXTS[1]}), (0, {"text": TEXTS[0]})]


def test_the_text_can_be_left_out(running):
    results = rerank(running, documents="Cats", return_documents=False, top_n=5).json()["results"]
    assert [result.keys() for result in results] == [{"index", "relevance_score"}]


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        ("rerank", {"documents": []}, "documents", "length >= 1"),
        ("rerank", {"documents": ["a"] * 2049}, "documents", "2048"),
        ("rerank", {"documents": ["a", {"image": "b"}]}, "documents[1]", "`text`"),
        ("rerank", {"query": " "}, "query", "empty"),
        ("rerank", {"top_n": -1}, "top_n", ">= 0"),
        ("rerank", {"truncate_prompt_tokens": 4}, "truncate_prompt_tokens", "at least 5"),
        ("rerank", {"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("rerank", {"model": "embed"}, "model", "use /v1/embeddings"),
        ("embeddings", {"model": "rerank"}, "model", "use /v1/rerank"),
        ("embeddings", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "at least 3"),
        ("embeddings", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        ("embeddings", {"truncation_side": "left"}, "truncation_side", "keeps the start"),
        ("completions", {"model": "rerank", "prompt": "a"}, "model", "use /v1/rerank"),
    ],
)
def test_a_bad_request_names_its_field(running, path, fields, param, cause):
    valid = (
        {"model": "rerank", "query": "a", "documents": ["b"]} if path == "rerank" else {"model": "embed", "input": "a"}
    )
    response = running.http.post(f"/v1/{path}", json=valid | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


async def test_the_async_client_reranks_as_http_does(running):
    async with tokenway.aload(model_folder(RERANK_MODEL), device="cpu") as model:
        reply = await model.rerank(QUERY, TEXTS, top_n=1)
    assert isinstance(reply, tokenway.RerankReply)
    assert [result.relevance_score for result in reply.results] == pytest.approx(
        [max(scores(rerank(running)))], abs=1e-4
    )


def test_the_manuals_examples_run_and_print_what_their_comments_say(running):
    page = (Path(__file__).parents[2] / "docs/retrieval.md").read_text().replace("http://127.0.0.1:8000", running.url)
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", program, re.MULTILINE) != []
