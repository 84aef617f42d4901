"""The API, as one table."""

from collections.abc import Callable
from typing import Any, ClassVar

from msgspec import Struct

from tokenway.gateway import operations
from tokenway.gateway.dialects.anthropic import (
    CountTokensBody,
    MessageReply,
    MessagesBody,
    TokenCountReply,
    anthropic_error,
)
from tokenway.gateway.dialects.chat import ChatBody, ChatReply
from tokenway.gateway.dialects.completions import CompletionBody, CompletionReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody, LikelihoodsReply
from tokenway.gateway.dialects.models import ModelCard, ModelList
from tokenway.gateway.dialects.responses import ResponseReply, ResponsesBody
from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody, TokenizeReply
from tokenway.gateway.edge import listings

ErrorShape = Callable[[HttpError], object]


class ApiRoute(Struct, frozen=True):
    path: str
    reply: type

    @property
    def name(self) -> str:
        return self.path.replace(":path", "")


class GetRoute(ApiRoute, frozen=True):
    listing: listings.Listing
    error: ErrorShape = openai_error
    method: ClassVar = "GET"


class PostRoute(ApiRoute, frozen=True):
    body: type[Any]  # it has a `model`
    operation: operations.Operation
    error: ErrorShape = openai_error
    method: ClassVar = "POST"


API: list[GetRoute | PostRoute] = [
    PostRoute("/v1/chat/completions", ChatReply, ChatBody, operations.generate),
    PostRoute("/v1/completions", CompletionReply, CompletionBody, operations.generate),
    PostRoute("/v1/responses", ResponseReply, ResponsesBody, operations.generate),
    PostRoute("/v1/messages", MessageReply, MessagesBody, operations.generate, anthropic_error),
    PostRoute("/v1/messages/count_tokens", TokenCountReply, CountTokensBody, operations.count_tokens, anthropic_error),
    PostRoute("/v1/likelihoods", LikelihoodsReply, LikelihoodsBody, operations.likelihoods),
    PostRoute("/v1/embeddings", EmbeddingsReply, EmbeddingsBody, operations.embeddings),
    GetRoute("/v1/models", ModelList, listings.list_models),
    GetRoute("/v1/models/{model:path}", ModelCard, listings.show_model),
    PostRoute("/tokenize", TokenizeReply, TokenizeBody, operations.tokenize),
    PostRoute("/detokenize", DetokenizeReply, DetokenizeBody, operations.detokenize),
]
