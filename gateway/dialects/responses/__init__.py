"""OpenAI's Responses API, without stored state."""

from tokenway.gateway.dialects.responses.body import ResponsesBody
from tokenway.gateway.dialects.responses.reply import ResponseReply
from tokenway.gateway.dialects.responses.writer import RESPONSES_ERRORS

__all__ = ["RESPONSES_ERRORS", "ResponseReply", "ResponsesBody"]
