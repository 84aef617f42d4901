"""What one key has asked of this process since it started."""

from msgspec import Struct

from tokenway.gateway.schema import Usage


class KeyUse(Struct):
    """Running totals, as the status shows them."""

    name: str
    requests: int = 0  # finished ones, whatever their outcome
    refused: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, usage: Usage, *, was_refused: bool, failed: bool) -> None:
        self.requests += 1
        self.refused += was_refused
        self.errors += failed
        self.prompt_tokens += usage.prompt_tokens
        self.completion_tokens += usage.completion_tokens
