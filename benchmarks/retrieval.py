"""A batch to embed and a batch to rerank, over HTTP, beside sentence-transformers in the caller's own process."""

import asyncio
import time
from collections.abc import Callable

import httpx
import numpy as np

from benchmarks.contest import Settings
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.prose import prose
from benchmarks.replies import WrongReplyError
from tests.support.engines import EMBEDDING_MODEL, RERANK_MODEL, model_folder
from tests.support.gateway import gateway
from tokenway.backends.machine import default_threads

PEER = "sentence-transformers"
TEXTS = 512
FEWEST_WORDS, MOST_WORDS = 10, 150  # from a title to a passage, all within the embedding model's context
QUERY = "How is an exception raised from inside a generator?"
TOLERANCE = 1e-4

Contestant = Callable[[list[str]], np.ndarray]


async def retrieval(settings: Settings) -> list[Comparison]:
    return await asyncio.to_thread(_measure, settings)


def _measure(settings: Settings) -> list[Comparison]:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(default_threads())
    folders = {"embed": str(model_folder(EMBEDDING_MODEL)), "rerank": str(model_folder(RERANK_MODEL))}
    embedder, reranker = SentenceTransformer(folders["embed"]), CrossEncoder(folders["rerank"])
    with gateway(config={"models": [{"name": name, "source": folder} for name, folder in folders.items()]}) as running:
        embedding: dict[str, Contestant] = {OURS: lambda texts: _embed(running.http, texts), PEER: embedder.encode}
        reranking: dict[str, Contestant] = {
            OURS: lambda texts: _rerank(running.http, texts),
            PEER: lambda texts: reranker.predict([(QUERY, text) for text in texts]),
        }
        count, targets = settings.sized(TEXTS), [Target(PEER, 1.0, at_least=True)]
        return [
            Comparison(
                f"{work} {count} texts in one request", "texts/s", _race(entries, count, settings.repeats), targets
            )
            for work, entries in (("Embed", embedding), ("Rerank", reranking))
        ]


def _race(contestants: dict[str, Contestant], count: int, repeats: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    random, order = np.random.default_rng(0), list(contestants)
    for _ in range(1 + repeats):  # the first round warms both up
        texts = [prose(words) for words in random.integers(FEWEST_WORDS, MOST_WORDS, count).tolist()]
        results = {}
        for name in order:
            began = time.perf_counter()
            results[name] = contestants[name](texts)
            samples[name].append(count / (time.perf_counter() - began))
        if (gap := np.abs(results[OURS] - results[PEER]).max()) > TOLERANCE:
            raise WrongReplyError(f"tokenway's results are {gap:.1e} from {PEER}'")
        order.reverse()
    return {name: rates[1:] for name, rates in samples.items()}


def _embed(http: httpx.Client, texts: list[str]) -> np.ndarray:
    reply = http.post("/v1/embeddings", json={"model": "embed", "input": texts}).raise_for_status().json()
    return np.array([item["embedding"] for item in reply["data"]])


def _rerank(http: httpx.Client, texts: list[str]) -> np.ndarray:
    reply = http.post("/v1/rerank", json={"model": "rerank", "query": QUERY, "documents": texts})
    results = sorted(reply.raise_for_status().json()["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])
