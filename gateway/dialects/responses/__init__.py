"""OpenAI's Responses API."""

from tokenway.gateway.dialects.responses.body import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.responses.overflow import overflow_stream
from tokenway.gateway.dialects.responses.reply import DeletedResponse, ResponseReply

__all__ = ["DeletedResponse", "ResolvedBody", "ResponseReply", "ResponsesBody", "overflow_stream"]
