"""OpenAI's Chat Completions API."""

from tokenway.gateway.dialects.chat.body import ChatBody
from tokenway.gateway.dialects.chat.reply import ChatChunk, ChatReply

__all__ = ["ChatBody", "ChatChunk", "ChatReply"]
