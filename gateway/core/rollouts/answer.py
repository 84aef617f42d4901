"""An answer that is remembered, and that says where it came from."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenway.gateway.core.answer import Answer
from tokenway.gateway.core.rollouts.memory import digest
from tokenway.gateway.events import Event, Finish, Rollout, fold
from tokenway.gateway.schema import Message


class RolloutAnswer(Answer):
    async def events(self) -> AsyncGenerator[Event, None]:
        kept = []
        async with aclosing(super().events()) as events:
            async for event in events:
                kept.append(event)
                if isinstance(event, Finish):
                    self._finish(event, kept)
                yield event

    def _finish(self, finish: Finish, events: list[Event]) -> None:
        """Before the client hears of it, so that its next request finds the answer."""
        prompt, whole = self._request.prompts[0], fold(events)
        trajectory = digest([*prompt.ids, *whole.ids])
        finish.rollout = Rollout(prompt.extends, finish.checkpoint or None, self.sequence.weight_versions, trajectory)
        if self._request.is_chat:
            message = Message("assistant", whole.content, reasoning=whole.reasoning or None, tool_calls=whole.calls)
            self._model.answers.remember(self._caller.tenant, prompt, message, whole.ids, trajectory)
