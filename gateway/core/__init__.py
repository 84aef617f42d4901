"""Models, and generating from them. HTTP, the commands and the Python API are doors onto this."""

from tokenway.gateway.core.catalog import Catalog
from tokenway.gateway.core.embeddings import Embedding
from tokenway.gateway.core.generation import Generation, generate
from tokenway.gateway.core.likelihoods import Scoring
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.pairs import PairWriter
from tokenway.gateway.core.prompts import check_ids, make_prompt
from tokenway.gateway.core.reranking import Reranking
from tokenway.gateway.core.settings import ModelSettings
from tokenway.gateway.core.work import Caller, MemoryAccount, Work

__all__ = [
    "Caller",
    "Catalog",
    "Embedding",
    "Generation",
    "MemoryAccount",
    "ModelSettings",
    "PairWriter",
    "Reranking",
    "Scoring",
    "ServedModel",
    "Work",
    "check_ids",
    "generate",
    "make_prompt",
]
