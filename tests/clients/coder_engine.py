"""An engine that plays an agent's model, turn by turn, in Qwen3-Coder's format."""

import json
from pathlib import Path

from tokenway.backends import Backend, Capabilities, Step

CONTEXT_LENGTH = 100_000
END_OF_TURN = 2  # <|im_end|>


class CoderEngine(Backend):
    def __init__(self, spec):
        self._vocabulary = spec.vocabulary
        self._folder = Path(spec.options["folder"])

    async def connect(self):
        return Capabilities(context_length=CONTEXT_LENGTH, constraints=frozenset({"json_schema"}))

    async def generate(self, request):
        prompt = self._spell(request.prompt)
        with (self._folder / "prompts").open("a") as log:
            log.write(json.dumps(prompt) + "\n")
        ids = self._continuation(request, *self._turn(prompt))
        for token in ids[: request.max_tokens]:
            yield Step([token], finish="stop" if token in request.stop_ids else None)
            if token in request.stop_ids:
                return
        yield Step(finish="length")

    def _turn(self, prompt):
        """Its whole text, and the arguments of its call."""
        if "<tools>" not in prompt:  # an agent asks for a title or a summary
            return "A summary.", None
        turns = json.loads((self._folder / "turns.json").read_text())
        text, name, arguments = turns[min(prompt.count("<|im_start|>assistant"), len(turns)) - 1]
        if name is None:
            return text, None
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"{text}\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>".lstrip(), arguments

    def _continuation(self, request, text, arguments):
        if request.constraint:
            ids = [*self._vocabulary.encode_plain(json.dumps(arguments)), END_OF_TURN]
            return ids[len(request.generated) - request.constraint.start :]
        rest = text.removeprefix(self._spell(request.generated).lstrip())
        if allowed := [token for token, bias in request.sampling.logit_bias.items() if bias > 0]:  # a forced call
            fitting = [token for token in allowed if f"{rest}<|im_end|>".startswith(self._spell([token]))]
            return (fitting or allowed)[:1]
        return [*self._vocabulary.encode_plain(rest), END_OF_TURN]

    def _spell(self, ids):
        return b"".join(map(self._vocabulary.token_bytes, ids)).decode(errors="replace")
