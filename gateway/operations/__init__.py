"""What the API can do, from a dialect's body to its reply. Every door calls these."""

from tokenway.gateway.operations.generation import generate, likelihoods, respond
from tokenway.gateway.operations.prepared import Operation, Prepared, Stream, context_for
from tokenway.gateway.operations.retrieval import embeddings, rerank
from tokenway.gateway.operations.tokens import count_input_tokens, count_tokens, detokenize, tokenize

__all__ = [
    "Operation",
    "Prepared",
    "Stream",
    "context_for",
    "count_input_tokens",
    "count_tokens",
    "detokenize",
    "embeddings",
    "generate",
    "likelihoods",
    "rerank",
    "respond",
    "tokenize",
]
