"""What a sequence asks of a replica, and the refusal when no replica has it."""

from collections.abc import Sequence

from msgspec import Struct, field

from tokenway.backends import Capabilities, ConstraintKind, TokenRequest
from tokenway.gateway.errors import ApiError, bad_field
from tokenway.gateway.fleet.replica import Replica


class Needs(Struct, kw_only=True):
    prompt_tokens: int
    answer_tokens: int = 0
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    constraint: ConstraintKind | None = None
    mid_constraint: bool = False
    checkpoint: str | None = None  # None takes any
    avoided: set[Replica] = field(default_factory=set)  # these failed it, and come last
    barred: set[Replica] = field(default_factory=set)  # these get no further chance

    def describe(self, request: TokenRequest, *, open_ended: bool) -> None:
        self.answer_tokens = len(request.generated) + (min(1, request.max_tokens) if open_ended else request.max_tokens)
        self.top_logprobs = request.top_logprobs or 0
        self.prompt_logprobs = request.score_prompt_from is not None
        if request.constraint:
            self.constraint = request.constraint.kind
            self.mid_constraint = len(request.generated) > request.constraint.start

    def met_by(self, replica: Replica) -> bool:
        """A replica that has never connected may turn out to have anything."""
        able = replica.health.capabilities
        return (
            replica not in self.barred
            and self.checkpoint in (None, replica.checkpoint)
            and (able is None or (self._lacking(able) is None and self._length <= able.context_length))
        )

    def refusal(self, replicas: Sequence[Replica]) -> ApiError:
        """Why none of `replicas`, which is not empty, will do."""
        known = [replica.health.capabilities for replica in replicas if replica.health.capabilities]
        if contexts := [able.context_length for able in known if self._lacking(able) is None]:
            return ApiError(
                f"this model's maximum context length is {max(contexts)} tokens, but the request needs {self._length}: "
                f"{self.prompt_tokens} for the prompt and {self.answer_tokens} for the answer",
                param="max_tokens" if self.prompt_tokens < max(contexts) else None,
                code="context_length_exceeded",
            )
        # The replica that comes closest names the field, so that a field which some replica has is not blamed.
        _, param, cause = max(lack for able in known if (lack := self._lacking(able)))
        if param == "top_logprobs":
            cause = cause.format(max(able.max_top_logprobs for able in known if self._can_score(able)))
        return bad_field(param, cause, code="unsupported")

    @property
    def _length(self) -> int:
        return self.prompt_tokens + self.answer_tokens

    def _can_score(self, able: Capabilities) -> bool:
        return able.prompt_logprobs or not self.prompt_logprobs

    def _lacking(self, able: Capabilities) -> tuple[int, str, str] | None:
        """How far the replica got, the request's field, and the cause."""
        if not self._can_score(able):
            return 0, "echo", "no engine of this model gives prompt logprobs"
        if self.top_logprobs > able.max_top_logprobs:
            return 1, "top_logprobs", "this model's engines give at most {}"
        if self.constraint and self.constraint not in able.constraints:
            return 2, "response_format", f"no engine that could take this request enforces a {self.constraint}"
        if self.mid_constraint and not able.resumes_constraints:
            return 3, "response_format", "no engine of this model can take up a constrained answer part-way"
        return None
