"""OpenAI's Responses API."""

from tokenway.gateway.dialects.responses.body import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.responses.early_failures import failed_stream, overflow_stream
from tokenway.gateway.dialects.responses.reply import DeletedResponse, InputTokensReply, ResponseReply

__all__ = [
    "DeletedResponse",
    "InputTokensReply",
    "ResolvedBody",
    "ResponseReply",
    "ResponsesBody",
    "failed_stream",
    "overflow_stream",
]
