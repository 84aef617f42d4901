"""OpenAI's Responses API."""

from tokenway.gateway.dialects.responses.body import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.responses.overflow import overflow_stream
from tokenway.gateway.dialects.responses.reply import DeletedResponse, InputTokensReply, ResponseReply

__all__ = ["DeletedResponse", "InputTokensReply", "ResolvedBody", "ResponseReply", "ResponsesBody", "overflow_stream"]
