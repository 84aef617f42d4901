"""OpenAI's Responses API, without stored state."""

from tokenway.gateway.dialects.responses.body import ResponsesBody
from tokenway.gateway.dialects.responses.reply import ResponseReply

__all__ = ["ResponseReply", "ResponsesBody"]
