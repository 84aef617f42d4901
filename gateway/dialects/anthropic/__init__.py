"""Anthropic's Messages API."""

from tokenway.gateway.dialects.anthropic.body import CountTokensBody, MessagesBody
from tokenway.gateway.dialects.anthropic.errors import anthropic_error
from tokenway.gateway.dialects.anthropic.reply import MessageReply, TokenCountReply

__all__ = ["CountTokensBody", "MessageReply", "MessagesBody", "TokenCountReply", "anthropic_error"]
