"""The API, as one table."""

from collections.abc import Awaitable, Callable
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
from tokenway.gateway.dialects.rerank import RerankBody, RerankReply
from tokenway.gateway.dialects.responses import DeletedResponse, ResponseReply, ResponsesBody
from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody, TokenizeReply, TokenizerInfo
from tokenway.gateway.edge import listings
from tokenway.gateway.edge.status import show_status
from tokenway.gateway.edge.status_reply import StatusReply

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
    query: tuple[str, ...] = ()  # the optional parameters that it reads
    polled: bool = False  # watchers ask all day, so a success is neither logged nor counted
    metered: bool = False  # it counts against the key's limits
    body: ClassVar = None
    method: ClassVar = "GET"


class DeleteRoute(GetRoute, frozen=True):
    method: ClassVar = "DELETE"


class PostRoute(ApiRoute, frozen=True):
    body: type[Any]  # it has a `model`
    operation: Callable[..., Awaitable[operations.Prepared]]
    error: ErrorShape = openai_error
    stores: bool = False  # the operation also takes the key's stored responses
    method: ClassVar = "POST"


API: list[GetRoute | PostRoute] = [
    PostRoute("/v1/chat/completions", ChatReply, ChatBody, operations.generate),
    PostRoute("/v1/completions", CompletionReply, CompletionBody, operations.generate),
    PostRoute("/v1/responses", ResponseReply, ResponsesBody, operations.respond, stores=True),
    GetRoute("/v1/responses/{response_id}", ResponseReply, listings.show_response, metered=True),
    DeleteRoute("/v1/responses/{response_id}", DeletedResponse, listings.delete_response, metered=True),
    PostRoute("/v1/messages", MessageReply, MessagesBody, operations.generate, anthropic_error),
    PostRoute("/v1/messages/count_tokens", TokenCountReply, CountTokensBody, operations.count_tokens, anthropic_error),
    PostRoute("/v1/likelihoods", LikelihoodsReply, LikelihoodsBody, operations.likelihoods),
    PostRoute("/v1/embeddings", EmbeddingsReply, EmbeddingsBody, operations.embeddings),
    PostRoute("/v1/rerank", RerankReply, RerankBody, operations.rerank),
    PostRoute("/v2/rerank", RerankReply, RerankBody, operations.rerank),  # where Cohere's clients send it
    GetRoute("/v1/models", ModelList, listings.list_models),
    GetRoute("/v1/models/{model:path}", ModelCard, listings.show_model),
    PostRoute("/tokenize", TokenizeReply, TokenizeBody, operations.tokenize),
    PostRoute("/detokenize", DetokenizeReply, DetokenizeBody, operations.detokenize),
    GetRoute("/tokenizer_info", TokenizerInfo, listings.show_tokenizer, query=("model",)),
    GetRoute("/status", StatusReply, show_status, polled=True),
]
