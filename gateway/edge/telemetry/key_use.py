"""What one key has asked of this process since it started."""

from msgspec import Struct

from tokenway.gateway.edge.telemetry.record import Record


class KeyUse(Struct):
    name: str
    requests: int = 0  # finished ones, whatever their outcome
    refused: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, record: Record) -> None:
        outcome = record.outcome
        self.requests += 1
        self.refused += outcome == "refused"
        self.errors += outcome == "error"
        self.prompt_tokens += record.usage.prompt_tokens
        self.completion_tokens += record.usage.completion_tokens
