"""Real engines against a plain forward pass. The vLLM here is one that the adapter starts by itself."""

from contextlib import ExitStack

import httpx
import pytest

from tests.backends.reference import tokenizer
from tests.support.engines import EMBEDDING_MODEL, VLLM_ENVIRONMENT, gguf_file, llama_server, model_folder, vllm_python
from tokenway.backends.interface import EngineSpec, RequestError
from tokenway.backends.registry import create_backend


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-server", "vllm"])
async def test_embeddings_are_the_models_own(name, monkeypatch):
    import torch
    from transformers import AutoModel

    folder, vocabulary = model_folder(EMBEDDING_MODEL), tokenizer(EMBEDDING_MODEL)
    inputs = [
        vocabulary.encode(text, add_special_tokens=True) for text in ("A cat sat.", "Tokenization is unglamorous")
    ]
    model = AutoModel.from_pretrained(folder).requires_grad_(False)
    expected = [torch.nn.functional.normalize(model(torch.tensor([ids]))[0].mean(1))[0].tolist() for ids in inputs]

    with ExitStack() as servers:
        if name == "vllm":
            for variable, value in VLLM_ENVIRONMENT.items():
                monkeypatch.setenv(variable, value)
            where = {"options": {"python": str(vllm_python()), "dtype": "float32", "args": "--enforce-eager"}}
        else:
            server = llama_server("--embeddings", gguf=gguf_file("f32", EMBEDDING_MODEL), context_length=512)
            where = {"url": servers.enter_context(server).url}
        backend = create_backend(name, EngineSpec(model=str(folder), vocabulary=vocabulary, embeddings=True, **where))
        try:
            capabilities = await backend.connect()
            for vector, reference in zip(await backend.embed(inputs, {}), expected, strict=True):
                assert vector == pytest.approx(reference, abs=2e-3)
            with pytest.raises(RequestError) as refusal:
                await backend.embed([[2000] * (capabilities.context_length + 1)], {})
            assert refusal.value.code == "context_length_exceeded"
            if name == "vllm":  # other users of the machine can reach its port, but have no key
                async with httpx.AsyncClient(base_url=backend.spec.url) as http:
                    assert (await http.post("/invocations", json={"input": "a"})).status_code == 401
        finally:
            await backend.close()
