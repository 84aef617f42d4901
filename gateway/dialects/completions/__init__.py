"""OpenAI's Completions API."""

from tokenway.gateway.dialects.completions.body import CompletionBody
from tokenway.gateway.dialects.completions.reply import CompletionReply

__all__ = ["CompletionBody", "CompletionReply"]
