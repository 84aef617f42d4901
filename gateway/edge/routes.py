"""The API, as one table."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct

from tokenway.gateway.dialects.anthropic import (
    CountTokensBody,
    MessageReply,
    MessagesBody,
    TokenCountReply,
    anthropic_error,
)
from tokenway.gateway.dialects.chat.body import ChatBody
from tokenway.gateway.dialects.chat.reply import ChatReply
from tokenway.gateway.dialects.completions.body import CompletionBody, CompletionReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody, LikelihoodsReply
from tokenway.gateway.dialects.models import ModelCard, ModelList
from tokenway.gateway.dialects.responses import ResponseReply, ResponsesBody
from tokenway.gateway.dialects.shared.errors import openai_error
from tokenway.gateway.dialects.shared.writer import GenerationBody
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody, TokenizeReply
from tokenway.gateway.edge import handlers
from tokenway.gateway.edge.call import Handler
from tokenway.gateway.errors import ApiError

ErrorShape = Callable[[ApiError], object]


class ApiRoute(Struct, frozen=True):
    path: str
    handler: Handler
    body: type | None  # None for a GET
    reply: type
    error: ErrorShape = openai_error
    streams: bool = False

    @property
    def method(self) -> Literal["GET", "POST"]:
        return "GET" if self.body is None else "POST"

    @property
    def name(self) -> str:
        return self.path.replace(":path", "")


def _generation(path: str, body: type[GenerationBody], reply: type, error: ErrorShape = openai_error) -> ApiRoute:
    return ApiRoute(path, partial(handlers.generate, body), body, reply, error, streams=True)


API = [
    _generation("/v1/chat/completions", ChatBody, ChatReply),
    _generation("/v1/completions", CompletionBody, CompletionReply),
    _generation("/v1/responses", ResponsesBody, ResponseReply),
    _generation("/v1/messages", MessagesBody, MessageReply, anthropic_error),
    ApiRoute("/v1/messages/count_tokens", handlers.count_tokens, CountTokensBody, TokenCountReply, anthropic_error),
    ApiRoute("/v1/likelihoods", handlers.likelihoods, LikelihoodsBody, LikelihoodsReply),
    ApiRoute("/v1/embeddings", handlers.embeddings, EmbeddingsBody, EmbeddingsReply),
    ApiRoute("/v1/models", handlers.list_models, None, ModelList),
    ApiRoute("/v1/models/{model:path}", handlers.show_model, None, ModelCard),
    ApiRoute("/tokenize", handlers.tokenize, TokenizeBody, TokenizeReply),
    ApiRoute("/detokenize", handlers.detokenize, DetokenizeBody, DetokenizeReply),
]
