"""Token counts in OpenAI's shape."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.gateway.events import Event
from tokenway.gateway.schema import Prompt, Usage


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class UsageReply(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


def usage_reply(usage: Usage) -> UsageReply:
    return UsageReply(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.prompt_tokens + usage.completion_tokens,
        PromptDetails(usage.cached_tokens),
        CompletionDetails(usage.reasoning_tokens),
    )


class RunningUsage:
    """The usage of a stream so far, for a client that wants it in every chunk."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._usage = Usage(prompt_tokens=sum(len(prompt.ids) for prompt in prompts))

    def after(self, event: Event) -> UsageReply:
        self._usage.completion_tokens += len(event.ids)
        return usage_reply(self._usage)
