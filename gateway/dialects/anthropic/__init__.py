"""Anthropic's Messages API."""

from tokenway.gateway.dialects.anthropic.body import CountTokensBody, MessagesBody
from tokenway.gateway.dialects.anthropic.errors import ANTHROPIC_ERRORS
from tokenway.gateway.dialects.anthropic.reply import MessageReply, TokenCountReply

__all__ = ["ANTHROPIC_ERRORS", "CountTokensBody", "MessageReply", "MessagesBody", "TokenCountReply"]
