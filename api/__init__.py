"""Run models in this process, with the replies of tokenway's HTTP API. `load` is the way in."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenway.gateway.dialects.chat import ChatChunk, ChatReply
    from tokenway.gateway.dialects.completions import CompletionReply
    from tokenway.gateway.dialects.embeddings import EmbeddingsReply
    from tokenway.gateway.dialects.likelihoods import LikelihoodsReply
    from tokenway.gateway.dialects.rerank import RerankReply
    from tokenway.gateway.errors import (
        ApiError,
        BadAnswerError,
        ConfigError,
        InvalidRequestError,
        NotFoundError,
        UnavailableError,
    )
    from tokenway.gateway.library.async_client import AsyncClient
    from tokenway.gateway.library.client import Client
    from tokenway.gateway.library.loading import aload, load
    from tokenway.gateway.library.warning import AdjustmentWarning

__all__ = [
    "AdjustmentWarning",
    "ApiError",
    "AsyncClient",
    "BadAnswerError",
    "ChatChunk",
    "ChatReply",
    "Client",
    "CompletionReply",
    "ConfigError",
    "EmbeddingsReply",
    "InvalidRequestError",
    "LikelihoodsReply",
    "NotFoundError",
    "RerankReply",
    "UnavailableError",
    "aload",
    "load",
]
_HOMES = (
    "errors",
    "library.warning",
    "library.loading",
    "dialects.chat",
    "dialects.completions",
    "dialects.embeddings",
    "dialects.likelihoods",
    "dialects.rerank",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """On first use, since a plug-in that imports `tokenway.backends` has no need of the gateway."""
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"tokenway.gateway.{home}"), name, None):
                return found
        raise AttributeError(f"module 'tokenway' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
