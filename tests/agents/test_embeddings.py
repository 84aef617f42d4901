import openai
import pytest

from tests.support.engines import EMBEDDING_MODEL, gguf_file, llama_server, model_folder
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

TEXTS = ["A cat sat.", "Tokenization is unglamorous, naïve work"]


@pytest.fixture(scope="module")
def client():
    with llama_server("--embeddings", gguf=gguf_file("f32", EMBEDDING_MODEL), context_length=512) as server:
        replicas = [{"backend": "llama-server", "url": server.url}]
        model = {"name": "e", "source": str(model_folder(EMBEDDING_MODEL)), "embeddings": True, "replicas": replicas}
        with (
            gateway(config={"models": [model]}) as running,
            openai.OpenAI(base_url=f"{running.url}/v1", api_key="none") as client,
        ):
            yield client


@pytest.fixture(scope="module")
def expected():
    """Each text's ids, and its vector by a plain forward pass."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = model_folder(EMBEDDING_MODEL)
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    model = AutoModel.from_pretrained(folder).requires_grad_(False)
    return inputs, [torch.nn.functional.normalize(model(torch.tensor([ids]))[0].mean(1))[0].tolist() for ids in inputs]


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])  # the SDK asks for base64 itself
@pytest.mark.parametrize("as_ids", [False, True])
def test_the_sdk_gets_the_models_own_vectors(client, expected, encoding, as_ids):
    inputs, vectors = expected
    reply = client.embeddings.create(model="e", input=inputs if as_ids else TEXTS, encoding_format=encoding)
    assert [item.index for item in reply.data] == [0, 1]
    for item, vector in zip(reply.data, vectors, strict=True):
        assert item.embedding == pytest.approx(vector, abs=2e-3)
    assert reply.usage.prompt_tokens == sum(map(len, inputs))


def test_base64_is_sent_when_asked_for(client):
    assert (
        len(client.embeddings.create(model="e", input="a", encoding_format="base64").data[0].embedding) == 384 * 16 / 3
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "a " * 600}, "input"),
        ({"input": [10**6]}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
    ],
)
def test_a_bad_input_names_its_field(client, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.embeddings.create(model="e", **body)
    assert refusal.value.param == param


def test_an_embedding_model_does_not_chat(client):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        client.responses.create(model="e", input="Hello")
