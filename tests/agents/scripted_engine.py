"""An engine that says what a test has written down: the test model is too small to think or call of its own accord."""

import json
from pathlib import Path

import msgspec

from tokenway.backends import Backend, Capabilities, EngineError, Score, Step

CONTEXT_LENGTH = 1000


class ScriptedEngine(Backend):
    def __init__(self, spec):
        self._vocabulary = spec.vocabulary
        self._folder = Path(spec.options["folder"])

    async def connect(self):
        return Capabilities(context_length=CONTEXT_LENGTH, constraints=frozenset({"json_schema", "regex", "choice"}))

    async def generate(self, request):
        script = json.loads((self._folder / "script.json").read_text())
        with (self._folder / "requests").open("ab") as log:
            log.write(msgspec.json.encode(request) + b"\n")
        ids = self._continuation(request, script)[: request.max_tokens]
        if not ids:
            yield Step(finish="length")
        for start in range(0, len(ids), script["step"]):
            if script["dies_after"] is not None and len(request.generated) + start >= script["dies_after"]:
                raise EngineError("as scripted")
            part = ids[start : start + script["step"]]
            scores = [] if request.top_logprobs is None else [_score(token, request.top_logprobs) for token in part]
            finish = "stop" if part[-1] in request.stop_ids else "length"
            yield Step(part, scores, finish if start + len(part) == len(ids) else None)

    def _continuation(self, request, script):
        if forced := [token for token, bias in request.sampling.logit_bias.items() if bias == 100]:
            return forced[:1] if request.stop_ids.isdisjoint(forced) else [*request.stop_ids.intersection(forced)]
        done = list(request.generated)
        if request.constraint:
            return self._turn(script["constrained"])[len(done) - request.constraint.start :]
        free = self._turn(script["free"])
        return free[len(done) :] if free[: len(done)] == done else self._turn(script["interrupted"])

    def _turn(self, pieces):
        return [*(token for piece in pieces for token in self._vocabulary.encode_plain(piece)), 2]  # <|im_end|>


def _score(token, alternatives):
    logprob = -token / 50_000
    return Score(logprob, [(token + rank, logprob - rank) for rank in range(alternatives)])
