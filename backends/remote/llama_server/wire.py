"""llama-server's /completion, as far as it carries ids and logprobs."""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Any

import msgspec
from msgspec import Struct

from tokenway.backends.interface import Constraint, EngineError, Score, TokenRequest, Vocabulary
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.client import EventSplitter
from tokenway.backends.remote.connection import Connection
from tokenway.backends.remote.errors import ErrorFormat, unenforceable
from tokenway.backends.remote.schemas import llama_server_schema

Prompt = Sequence[int] | dict[str, Any]  # ids, or a string with images

IMPOSSIBLE = -1e30  # a probability that is zero in float32 is sent as the lowest float
RANDOM_SEED = 2**32 - 1
FORCE = 1e4  # a bias that outweighs any logit
MIN_TEMPERATURE = 1e-6  # a lower one overflows the logits, and the server then picks a token that its grammar aborts on
# The server's own flags can turn on any of these.
NEUTRAL = {
    "samplers": ["penalties", "top_k", "temperature", "min_p", "top_p"],
    "mirostat": 0,
    "dynatemp_range": 0,
    "min_keep": 0,
    "ignore_eos": False,
    "stop": [],
    "backend_sampling": False,
    "post_sampling_probs": False,
    # The server parses its output as a chat message, and fails on bytes that are not UTF-8. This parser reads nothing.
    "chat_parser": '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}',
    "return_tokens": True,
    "timings_per_token": True,
    "response_fields": [
        "tokens",
        "tokens_predicted",
        "tokens_evaluated",
        "stop_type",
        "timings",
        "completion_probabilities",
    ],
}
_PARAMS = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "frequency_penalty", "presence_penalty")
ERRORS = ErrorFormat(
    # A 500 about the context size is no overflow: it means that other requests have filled the cache.
    overflow_phrases={400: ("context size",), 500: ("too large to process",)},
    has_constraint=lambda body: body.get("json_schema") or body.get("grammar"),
    has_images=lambda body: isinstance(body.get("prompt"), dict),
    image_phrases=("Failed to load image", "Failed to tokenize prompt"),
    params={key: key for key in _PARAMS} | {"repeat_penalty": "repetition_penalty", "n_predict": "max_tokens"},
    blame="Field'{}'",
)


class Alternative(Struct, gc=False):
    id: int
    logprob: float


class Probabilities(Struct, gc=False):
    logprob: float
    top_logprobs: list[Alternative]


class Timings(Struct, frozen=True, gc=False):
    cache_n: int = 0  # prompt tokens that were cached
    prompt_n: int = 0  # those that were read
    prompt_ms: float = 0.0


class Error(Struct, gc=False):
    message: str = ""
    code: int = 500


class Event(Struct, gc=False):
    """One token of a stream, the end of a stream, or a whole reply."""

    tokens: Sequence[int] = ()
    content: str = ""
    tokens_predicted: int = 0
    tokens_evaluated: int = 0  # the prompt's
    completion_probabilities: Sequence[Probabilities] = ()
    stop_type: str | None = None
    timings: Timings = Timings()
    error: Error | None = None


class SlotSettings(Struct):
    n_ctx: int


class Modalities(Struct, frozen=True):
    vision: bool = False


class Props(Struct):
    default_generation_settings: SlotSettings
    total_slots: int
    modalities: Modalities = Modalities()
    media_marker: str = "<__media__>"  # what builds that name none use


class Tokenized(Struct):
    tokens: list[int]


class ModelMeta(Struct):
    n_vocab: int


class ModelCard(Struct):
    id: str
    meta: ModelMeta
    aliases: Sequence[str] = ()


class Models(Struct):
    data: tuple[ModelCard]


decode_event = msgspec.json.Decoder(Event).decode


class EventStream:
    def __init__(self, response: Connection) -> None:
        self._response = response
        self._splitter = EventSplitter()
        self._unread: list[bytes] = []
        self._is_closed = False

    async def read(self) -> list[Event]:
        """At least one event."""
        await self._wait()
        lines, self._unread = self._unread, []
        return _decoded(lines)

    async def peek(self) -> Event:
        """The next event, which `read` will give too."""
        await self._wait()
        return _decoded(self._unread[:1])[0]

    def has_advanced(self) -> bool:
        lines = [] if self._is_closed else self._splitter.feed(self._response.take())
        self._unread += lines
        return bool(lines)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._response.release()

    async def _wait(self) -> None:
        while not self._unread:
            if not (data := await self._response.read()):
                raise EngineError("the stream ended with no finish")
            self._unread += self._splitter.feed(data)


def _decoded(lines: list[bytes]) -> list[Event]:
    try:
        events = list(map(decode_event, lines))
    except ValueError as error:
        raise EngineError(f"the engine sent a malformed event: {error}") from None
    for event in events:
        if event.error:
            raise ERRORS.classify(event.error.code, event.error.message, {})
    return events


def event_score(event: Event, count: int) -> Score:
    if not event.completion_probabilities:
        raise EngineError("the engine sent a token without its logprob")
    position = event.completion_probabilities[0]
    return score(position.logprob, position.top_logprobs, count)


def score(logprob: float, alternatives: Sequence[Alternative], count: int) -> Score:
    top = [(other.id, other.logprob if other.logprob > IMPOSSIBLE else -inf) for other in alternatives[:count]]
    return Score(logprob if logprob > IMPOSSIBLE else -inf, top)


def sampling_body(request: TokenRequest, vocabulary: Vocabulary, context_length: int) -> dict[str, Any]:
    sampling = request.sampling
    bias = dict(sampling.logit_bias)
    if sampling.frequency_penalty:
        # The server counts the prompt's tokens too, and this hands back what it takes for them.
        for token, count in text_counts(request.prompt, request).items():
            bias[token] = bias.get(token, 0.0) + count * sampling.frequency_penalty
    if request.constraint:
        # Its grammars take a control token for the text that spells it.
        bias |= dict.fromkeys(vocabulary.control_ids - request.stop_ids, -FORCE)
    is_penalised = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    temperature = sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0.0
    return NEUTRAL | {
        "temperature": temperature,
        "top_p": sampling.top_p,
        "top_k": min(sampling.top_k, vocabulary.size) if temperature else 1,
        "min_p": sampling.min_p,
        "logit_bias": list(bias.items()),
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": context_length if is_penalised else 0,
    }


def text_counts(ids: Sequence[int], request: TokenRequest) -> Counter[int]:
    """How often the server has each id, given that it never gets the images' placeholders."""
    return Counter(ids) - Counter(token for image in request.images for token in ids[image.start : image.end])


def forcing_body(token: int, alternatives: int) -> dict[str, Any]:
    return NEUTRAL | {
        "n_predict": 1,
        "n_probs": alternatives,
        "samplers": ["top_k"],
        "top_k": 1,
        "logit_bias": [(token, FORCE)],
    }


def forcing_run(run: Sequence[int], counts: Counter[int], context_length: int) -> dict[str, Any]:
    """Makes a forcing body force several different tokens in turn, after a prompt that has `counts` of each.

    Their biases fall in that order, and a penalty takes each out once it is used. No grammar can do this, since
    none admits plain text after part of a character.
    """
    penalty = FORCE * (len(run) + 1)
    return {
        "n_predict": len(run),
        "samplers": ["penalties", "top_k"],
        "logit_bias": [(token, FORCE * (len(run) - i) + penalty * counts[token]) for i, token in enumerate(run)],
        "frequency_penalty": penalty,
        "presence_penalty": 0,
        "repeat_penalty": 1,
        "repeat_last_n": context_length,
    }


def grammar_body(constraint: Constraint, alphabet: Alphabet) -> dict[str, Any]:
    if constraint.kind == "json_schema":
        return {"json_schema": llama_server_schema(constraint.source, alphabet)}
    if constraint.kind == "choice":
        choices = msgspec.json.decode(constraint.source, type=list[str])
        alphabet.require("".join(choices))
        literals = ("".join(f"\\U{ord(character):08x}" for character in choice) for choice in choices)
        return {"grammar": "root ::= " + " | ".join(f'"{literal}"' for literal in literals)}
    raise unenforceable("a regular expression")
