"""Drafts text on a sequence, piece by piece, with no logprobs and out of the client's sight."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TypeVar

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.core.conformance import misfit
from tokenway.gateway.errors import InvalidRequestError
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.text.constraints.forms import Form
from tokenway.gateway.text.formats.literals import valid_json
from tokenway.gateway.text.tokens.detokenizer import Detokenizer
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

T = TypeVar("T")
_HOTTEST_CHOICE = 2.0  # above this temperature, a bias of 100 may no longer keep other tokens out


class OutOfRoomError(Exception):
    """The answer has reached `max_tokens` or the end of the context."""


class Drafter:
    def __init__(self, sequence: TokenSequence, tokenizer: Tokenizer) -> None:
        self._sequence, self._tokenizer = sequence, tokenizer
        self._request = replace(sequence.request, constraint=None, top_logprobs=None, score_prompt_from=None)
        self._start = self._kept = len(sequence.ids)

    def restart(self, ids: Sequence[int]) -> None:
        """The draft becomes `ids`."""
        self._kept = self._start
        self._keep(ids)

    def write(self, text: str) -> None:
        self._keep(self._tokenizer.encode_continuation(text))

    async def choose(self, options: Mapping[T, str]) -> T:
        """The option whose text the model takes, where they part. None of that text is kept."""
        alive = {option: self._tokenizer.encode_continuation(text) for option, text in options.items()}
        sampling, at = self._request.sampling, 0
        while len(alive) > 1 and all(len(ids) > at for ids in alive.values()):
            if len(allowed := dict.fromkeys(ids[at] for ids in alive.values())) > 1:
                self._put(next(iter(alive.values()))[:at])
                bias = {token: 100 + min(0.0, sampling.logit_bias.get(token, 0.0)) / 2 for token in allowed}
                temperature = min(sampling.temperature, _HOTTEST_CHOICE)
                among = replace(sampling, logit_bias=bias, temperature=temperature, repetition_penalty=1.0)
                one = replace(self._request, sampling=among, max_tokens=len(self._sequence.ids) + 1)
                if not (chosen := [token async for step in self._sequence.extend(one) for token in step.ids]):
                    raise OutOfRoomError
                if not (alive := {option: ids for option, ids in alive.items() if ids[at] == chosen[0]}):
                    raise misfit("the engine ignores `logit_bias`, so it cannot be made to call")
            at += 1
        return min(alive, key=lambda option: len(alive[option]))

    async def text_until(self, closer: str) -> str:
        """What the model writes before `closer`, a control token or the end of its turn."""
        detokenizer, pieces, tail, marker = Detokenizer(self._tokenizer.bytes_of), list[str](), "", closer.strip()
        endings = self._tokenizer.control_ids | self._request.stop_ids
        async with aclosing(self._sequence.extend(self._request)) as steps:
            async for step in steps:
                for token in step.ids:
                    pieces.append("" if token in endings else detokenizer.add(token)[0])
                    tail = tail[-len(marker) :] + pieces[-1]
                    if token in endings or marker in tail:
                        return self._keep_value("".join(pieces), closer)
        raise OutOfRoomError

    async def constrained(self, form: Form) -> str:
        """A JSON value."""
        async with aclosing(held_to(form, self._sequence, self._request, hidden=True)) as steps:
            finishes = [step.finish async for step in steps]
        if finishes[-1] == "length":
            raise OutOfRoomError
        ids = [token for token in self._sequence.ids[self._kept :] if token not in self._request.stop_ids]
        if (value := valid_json(self._tokenizer.spell(ids).decode(errors="replace").strip())) is None:
            raise misfit("the engine's answer is not JSON, so it cannot enforce a schema")
        self._keep(ids)
        return value

    def _keep_value(self, text: str, closer: str) -> str:
        marker = closer.strip()
        begun = max(length for length in range(len(marker)) if text.endswith(marker[:length]))  # as in `</` + a token
        value = text.partition(marker)[0] if marker in text else text[: len(text) - begun]
        value = value.removesuffix(closer[: len(closer) - len(closer.lstrip())])
        self._keep(self._tokenizer.encode_plain(value))
        return value

    def _keep(self, ids: Sequence[int]) -> None:
        self._put(ids)
        self._kept = len(self._sequence.ids)

    def _put(self, ids: Sequence[int]) -> None:
        """After what is kept."""
        self._sequence.truncate(self._kept)
        self._sequence.ids += ids
        if len(self._sequence.ids) >= self._request.max_tokens:
            raise OutOfRoomError


async def held_to(
    form: Form, sequence: TokenSequence, request: TokenRequest, *, hidden: bool = False
) -> AsyncGenerator[Step, None]:
    """Go on under `form`, or under as much of it as an engine can hold."""
    start = len(sequence.ids)
    while True:
        try:
            constrained = replace(request, constraint=replace(form.held, start=start))
            async with aclosing(sequence.extend(constrained, hidden=hidden)) as steps:
                async for step in steps:
                    yield step
            return
        except InvalidRequestError as error:
            refused = (error.param, error.code, len(sequence.ids)) == ("constraint", "unsupported", start)
            if not (looser := refused and sequence.lease.forgive_refusals() and form.loosened(str(error))):
                raise
            form = looser
