"""For rollouts: remembers a finished answer, and says where it came from."""

from collections.abc import Sequence

from tokenway.gateway.core.context import Context
from tokenway.gateway.core.generating.validation import ValidRequest
from tokenway.gateway.core.models.answer_memory import digest
from tokenway.gateway.events import Event, Rollout, fold
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.schema import Message


def record_rollout(
    events: Sequence[Event], sequence: TokenSequence, request: ValidRequest, context: Context
) -> Rollout:
    """Remembers the answer that has these events. Call it before the finish is sent, so the next turn finds it."""
    prompt = request.prompts[0]  # a chat has only one, and only a chat can extend an earlier answer
    whole = fold(events)
    trajectory_digest = digest([*sequence.request.prompt, *whole.ids])
    if request.is_chat:
        message = Message("assistant", whole.content, reasoning=whole.reasoning or None, tool_calls=whole.calls)
        context.model.answers.remember(context.caller.account, prompt, message, whole.ids, trajectory_digest)
    provenance = sequence.provenance
    return Rollout(
        extends=prompt.extends,
        checkpoint=provenance.checkpoint_label or None,
        weight_versions=provenance.weight_versions,
        trajectory_digest=trajectory_digest,
    )
