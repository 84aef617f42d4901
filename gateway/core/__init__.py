"""Models, and the work that they do. HTTP, the commands and the Python API are doors onto this."""

from tokenway.gateway.core.context import Context
from tokenway.gateway.core.generating.generation import Generation, generate
from tokenway.gateway.core.generating.likelihoods import Scoring
from tokenway.gateway.core.models.catalog import Catalog
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.core.models.settings import ModelSettings
from tokenway.gateway.core.prompting.attachments import resolve_attachments, with_notes
from tokenway.gateway.core.prompting.prompts import make_prompt
from tokenway.gateway.core.prompting.sizes import check_ids, make_batch
from tokenway.gateway.core.retrieval.embeddings import Embedding, EmbeddingOptions
from tokenway.gateway.core.retrieval.pairs import PairWriter
from tokenway.gateway.core.retrieval.reranking import Reranking
from tokenway.gateway.core.retrieval.verdicts import Verdicts
from tokenway.gateway.core.work import Work

__all__ = [
    "Catalog",
    "Context",
    "Embedding",
    "EmbeddingOptions",
    "Generation",
    "ModelSettings",
    "PairWriter",
    "Reranking",
    "Scoring",
    "ServedModel",
    "Verdicts",
    "Work",
    "check_ids",
    "generate",
    "make_batch",
    "make_prompt",
    "resolve_attachments",
    "with_notes",
]
