"""How far an answer has come, and what is left to ask of the next replica."""

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest


class Progress:
    def __init__(self, request: TokenRequest) -> None:
        self.request = request  # as it stood when the present replica took over
        self.last: Step | None = None
        self._produced: list[int] = []
        self._advanced = False
        self._cache_counted = False

    def record(self, step: Step) -> bool:
        """Take a step in, and say whether to pass it on now. An empty one is only a sign of life."""
        if step.cached_tokens:
            if self._cache_counted:
                step.cached_tokens = 0
            self._cache_counted = True
        if step.finish:
            self.last = step
            return False
        if step.ids or step.prompt_scores is not None:
            self._produced += step.ids
            self._advanced = True
            return True
        return step.cached_tokens > 0

    def break_off(self, asked: TokenRequest) -> int | None:
        """The replica that was `asked` is done. Gives how many tokens it added, or None if nothing is to resume."""
        produced, request = self._produced, self.request
        if self.last or not self._advanced:
            return None
        # The answer may be complete, with only its finish lost.
        if produced and produced[-1] in request.stop_ids:
            self.last = Step(finish="stop")
        elif len(produced) >= asked.max_tokens:
            self.last = Step(finish="length")
        self.request = replace(
            request,
            generated=[*request.generated, *produced],
            max_tokens=request.max_tokens - len(produced),
            score_prompt_from=None,  # the scores came with the first step
        )
        # What the next replica has cached saves the client nothing: the prompt has been read already.
        self._produced, self._advanced, self._cache_counted = [], False, True
        return len(produced)
