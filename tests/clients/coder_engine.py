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
        prompt = b"".join(map(self._vocabulary.token_bytes, request.prompt)).decode()
        with (self._folder / "prompts").open("a") as log:
            log.write(json.dumps(prompt) + "\n")
        said = len(request.generated) - (request.constraint.start if request.constraint else 0)
        ids = [*self._vocabulary.encode_plain(self._answer(prompt, request.constraint)), END_OF_TURN]
        for token in ids[said:][: request.max_tokens]:
            yield Step([token], finish="stop" if token == END_OF_TURN else None)
        if len(ids) - said > request.max_tokens:
            yield Step(finish="length")

    def _answer(self, prompt, constraint):
        if "<tools>" not in prompt:  # an agent asks for a title or a summary
            return "A summary."
        turns = json.loads((self._folder / "turns.json").read_text())
        text, name, arguments = turns[min(prompt.count("<|im_start|>assistant"), len(turns)) - 1]
        if constraint:
            return json.dumps([{"name": name, "arguments": arguments}])
        if name is None:
            return text
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"{text}\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
