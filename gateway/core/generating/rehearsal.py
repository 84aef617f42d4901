"""Builds up text on a sequence, piece by piece, with no logprobs and out of the client's sight."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from typing import TypeVar

from msgspec.structs import replace

from tokenway.backends import Constraint
from tokenway.gateway.core.generating.conformance import not_enforced
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.text.formats.literals import valid_json
from tokenway.gateway.text.tokens.detokenizer import Detokenizer
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

T = TypeVar("T")
_HOTTEST_CHOICE = 2.0  # above this temperature, a bias of 100 may no longer keep other tokens out


class OutOfRoomError(Exception):
    """The answer has reached `max_tokens` or the end of the context."""


class Rehearsal:
    """Text at the end of a sequence that the gateway and the model take turns to write. Its owner takes it back later.

    Each method first drops whatever follows the text that has been kept. Any of them may raise OutOfRoomError.
    """

    def __init__(self, sequence: TokenSequence, tokenizer: Tokenizer) -> None:
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._request = replace(sequence.request, constraint=None, top_logprobs=None, score_prompt_from=None)
        self._start = len(sequence.ids)
        self._kept = self._start  # the length of the sequence, up to the end of the text that is kept

    def restart(self, ids: Sequence[int]) -> None:
        """Replaces all of its text by `ids`."""
        self._kept = self._start
        self._keep(ids)

    def write(self, text: str) -> None:
        """Adds text of the gateway's own."""
        self._keep(self._tokenizer.encode_continuation(text))

    async def choose(self, options: Mapping[T, str]) -> T:
        """Lets the model choose among texts that could come next, and returns the key of its choice. It adds nothing.

        The model is asked for a token only where the texts that are still in the running differ.
        """
        running = {key: self._tokenizer.encode_continuation(text) for key, text in options.items()}
        position = 0
        while len(running) > 1 and all(len(ids) > position for ids in running.values()):
            next_tokens = dict.fromkeys(ids[position] for ids in running.values())
            if len(next_tokens) > 1:
                common_start = next(iter(running.values()))[:position]
                chosen = await self._choose_token(common_start, next_tokens)
                running = {key: ids for key, ids in running.items() if ids[position] == chosen}
            position += 1
        return min(running, key=lambda key: len(running[key]))  # of several, one is the start of the others

    async def text_until(self, closer: str) -> str:
        """Lets the model write until `closer`, a control token or the end of its turn. Keeps and returns the text."""
        marker = closer.strip()
        endings = self._tokenizer.control_ids | self._request.stop_ids
        detokenizer = Detokenizer(self._tokenizer.bytes_of)
        pieces: list[str] = []
        tail = ""  # enough of the end of the text to find the marker in
        async with aclosing(self._sequence.extend(self._request)) as steps:
            async for step in steps:
                for token in step.ids:
                    if token in endings:
                        return self._keep_before(closer, "".join(pieces))
                    piece, _ = detokenizer.add(token)
                    pieces.append(piece)
                    tail = tail[-len(marker) :] + piece
                    if marker in tail:
                        return self._keep_before(closer, "".join(pieces))
        raise OutOfRoomError

    async def json_value(self, schema: Constraint) -> str:
        """Lets the model write a JSON value under a schema. Keeps and returns it."""
        request = replace(self._request, constraint=replace(schema, start=len(self._sequence.ids)))
        async with aclosing(self._sequence.extend(request, hidden=True)) as steps:
            finishes = [step.finish async for step in steps]
        if finishes[-1] == "length":
            raise OutOfRoomError
        ids = [token for token in self._sequence.ids[self._kept :] if token not in request.stop_ids]
        value = valid_json(self._tokenizer.spell(ids).decode(errors="replace").strip())
        if value is None:
            raise not_enforced("the engine's answer is not JSON, so it cannot enforce a schema")
        self._keep(ids)
        return value

    async def _choose_token(self, before: Sequence[int], allowed: Collection[int]) -> int:
        """Has the model take one of the `allowed` tokens, after the kept text and `before`."""
        self._put(before)
        sampling = self._request.sampling
        # The client's own bias against a token still counts, but cannot take it below the tokens that are not allowed.
        bias = {token: 100 + min(0.0, sampling.logit_bias.get(token, 0.0)) / 2 for token in allowed}
        temperature = min(sampling.temperature, _HOTTEST_CHOICE)
        among_allowed = replace(sampling, logit_bias=bias, temperature=temperature, repetition_penalty=1.0)
        request = replace(self._request, sampling=among_allowed, max_tokens=len(self._sequence.ids) + 1)
        chosen = [token async for step in self._sequence.extend(request) for token in step.ids]
        if not chosen:
            raise OutOfRoomError
        if chosen[0] not in allowed:
            raise not_enforced("the engine ignores `logit_bias`, so it cannot be made to call")
        return chosen[0]

    def _keep_before(self, closer: str, text: str) -> str:
        """Keeps and returns `text`, up to the closer. Its end may be only the start of one, such as `</`."""
        marker = closer.strip()
        if marker in text:
            value = text.partition(marker)[0]
        else:
            begun = max(length for length in range(len(marker)) if text.endswith(marker[:length]))
            value = text[: len(text) - begun]
        space_before_marker = closer[: len(closer) - len(closer.lstrip())]
        value = value.removesuffix(space_before_marker)
        self._keep(self._tokenizer.encode_plain(value))
        return value

    def _keep(self, ids: Sequence[int]) -> None:
        self._put(ids)
        self._kept = len(self._sequence.ids)

    def _put(self, ids: Sequence[int]) -> None:
        """Puts `ids` straight after the kept text."""
        self._sequence.truncate(self._kept)
        self._sequence.append(ids)
        if len(self._sequence.ids) >= self._request.max_tokens:
            raise OutOfRoomError
