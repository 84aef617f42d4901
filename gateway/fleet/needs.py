"""What a sequence asks of a replica, and the refusal when no replica has it."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.backends import Capabilities, ConstraintKind, TokenRequest
from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.fleet.replica import Replica


class Needs(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    answer_tokens: int = 0
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    images: int = 0
    constraint: ConstraintKind | None = None
    mid_constraint: bool = False  # it is part-way through the constraint
    mid_sampling: bool = False  # its seed and penalties must carry on exactly
    checkpoint: str | None = None  # None takes any
    avoided: frozenset[Replica] = frozenset()  # these come last
    barred: frozenset[Replica] = frozenset()
    work: object = None  # the request, or the inputs to embed: what the quarantine knows it by
    from_start: bool = True  # it has no token yet

    @classmethod
    def of(cls, request: TokenRequest, generated: int = 0, *, open_ended: bool) -> "Needs":
        return cls(
            prompt_tokens=len(request.prompt),
            answer_tokens=min(generated + 1, request.max_tokens) if open_ended else request.max_tokens,
            top_logprobs=request.top_logprobs or 0,
            prompt_logprobs=request.score_prompt_from is not None,
            images=len(request.images),
            constraint=request.constraint.kind if request.constraint else None,
            work=request,
            from_start=not generated,
        )

    def met_by(self, replica: Replica) -> bool:
        """A replica that has never connected may turn out to have anything."""
        able = replica.health.capabilities
        return (
            replica not in self.barred
            and self.checkpoint in (None, replica.checkpoint)
            and (able is None or (not self._lacking(able) and self._length <= able.context_length))
        )

    def refusal(self, replicas: Sequence[Replica]) -> InvalidRequestError:
        """Why none of `replicas`, which is not empty, will do."""
        known = [replica.health.capabilities for replica in replicas if replica.health.capabilities]
        if contexts := [able.context_length for able in known if self._lacking(able) is None]:
            return InvalidRequestError(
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
        """What the replica lacks: how many checks it passed first, the request's field, and the cause."""
        if not self._can_score(able):
            return 0, "prompt_logprobs", "no engine of this model gives prompt logprobs"
        if self.top_logprobs > able.max_top_logprobs:
            return 1, "top_logprobs", "this model's engines give at most {}"
        if self.constraint and self.constraint not in able.constraints:
            return 2, "constraint", f"no engine that could take this request enforces a {self.constraint}"
        if (self.mid_constraint and not able.resumes_constraints) or (self.mid_sampling and not able.resumes_sampling):
            return 3, "constraint", "no engine of this model can take up this answer part-way"
        if self.images > able.max_images:
            return 4, "messages", f"no engine that could take this request takes {self.images} images"
        return None
