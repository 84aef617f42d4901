"""Holds each reply against what the fake engine must have made, so that a failing contestant cannot look fast."""

from bisect import bisect_left
from itertools import accumulate
from math import isclose

import msgspec
from msgspec import Struct, field

from tests.support.fake_model import advance, fake_model, scored_continuation
from tests.support.fake_replies import Ask


class WrongReplyError(Exception):
    pass


class Exchange(Struct):
    """One request, and its reply as it came."""

    body: bytes
    sent: float = 0.0
    status: int = 0
    reads: list[tuple[float, bytes]] = []


class Receipt(Struct, frozen=True):
    checksum: int  # of the prompt's ids
    sent: float
    arrivals: dict[int, float]  # when the client had the nth token, for each that adds text


class _Said(Struct):
    content: str | None = None


class _Entry(Struct):
    logprob: float
    top_logprobs: list["_Entry"] = []


class _Logprobs(Struct):
    content: list[_Entry] | None = None


class _Choice(Struct):
    delta: _Said = field(default_factory=_Said)
    message: _Said | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Reply(Struct):
    choices: list[_Choice]


_decode = msgspec.json.Decoder(_Reply).decode


def check(exchange: Exchange) -> Receipt:
    """Raises WrongReplyError unless the reply is complete and right."""
    ask = msgspec.json.decode(exchange.body, type=Ask)
    prompt = ask.prompt_ids()
    expected = scored_continuation(prompt, ask.max_tokens or 0)
    pieces = [fake_model().text[token] for token, _ in expected]

    times, choices = _choices(exchange, streamed=bool(ask.stream))
    texts = [(choice.message or choice.delta).content or "" for choice in choices]
    # An answer that ends inside a character may show that with a replacement mark.
    if "".join(texts).removesuffix("" if pieces[-1] else "\ufffd") != "".join(pieces):
        raise WrongReplyError(f"the text is {''.join(texts)!r:.200}, not {''.join(pieces)!r:.200}")
    if (finishes := [choice.finish_reason for choice in choices if choice.finish_reason]) != ["length"]:
        raise WrongReplyError(f"the finish reasons are {finishes}")
    if ask.top_logprobs:
        entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content or ()]
        _check_logprobs(entries, [logprob for _, logprob in expected], pieces, ask.top_logprobs)

    received = list(accumulate(map(len, texts)))
    ends = enumerate(zip(pieces, accumulate(map(len, pieces)), strict=True), 1)
    arrivals = {nth: times[bisect_left(received, end)] for nth, (piece, end) in ends if piece}
    return Receipt(advance(0, prompt), exchange.sent, arrivals if ask.stream else {len(pieces): times[-1]})


def _choices(exchange: Exchange, *, streamed: bool) -> tuple[list[float], list[_Choice]]:
    """Each choice of each event, and when it came."""
    whole = b"".join([data for _, data in exchange.reads])
    if exchange.status != 200 or not whole:
        raise WrongReplyError(f"status {exchange.status}: {whole!r:.300}")
    if not streamed:
        events = [(exchange.reads[-1][0], whole)]
    elif whole.rstrip().endswith(b"data: [DONE]"):
        events, rest = [], b""
        for time, data in exchange.reads:
            *lines, rest = (rest + data).split(b"\n")
            events += [(time, line[5:]) for line in lines if line.startswith(b"data: {")]
    else:
        raise WrongReplyError(f"the stream has no end: {whole[-300:]!r}")
    try:
        timed = [(time, choice) for time, event in events for choice in _decode(event).choices]
    except msgspec.DecodeError as error:
        raise WrongReplyError(f"{error}: {whole[-300:]!r}") from None
    return [time for time, _ in timed], [choice for _, choice in timed]


def _check_logprobs(entries: list[_Entry], expected: list[float], pieces: list[str], alternatives: int) -> None:
    """LiteLLM drops most entries of tokens that end inside a character, and is measured all the same."""
    left = entries[::-1]
    for nth, (logprob, piece) in enumerate(zip(expected, pieces, strict=True), 1):
        if left and isclose(left[-1].logprob, logprob) and len(left[-1].top_logprobs) == alternatives:
            if piece or len(left) > sum(map(bool, pieces[nth:])):
                left.pop()
        elif piece:
            raise WrongReplyError(f"token {nth} lacks its logprob of {logprob}, or its {alternatives} alternatives")
    if left:
        raise WrongReplyError(f"{len(left)} logprobs belong to no token")
