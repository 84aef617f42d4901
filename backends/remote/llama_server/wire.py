"""The replies of llama-server, as far as they carry ids and logprobs."""

from collections.abc import Sequence
from math import inf
from typing import Any

import msgspec
from msgspec import Struct

from tokenway.backends.interface import EngineError, Score
from tokenway.backends.remote.errors import ErrorFormat

Prompt = Sequence[int] | dict[str, Any]  # ids, or a string with images

IMPOSSIBLE = -1e30  # a probability that is zero in float32 is sent as the lowest float
_PARAMS = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "frequency_penalty", "presence_penalty")
ERRORS = ErrorFormat(
    overflow_phrases={400: ("context size",), 500: ("too large to process",)},
    full_cache_phrases=("Context size has been exceeded",),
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


def event_score(event: Event, count: int) -> Score:
    """The score of the event's first token, with `count` alternatives."""
    if not event.completion_probabilities:
        raise EngineError("the engine sent a token without its logprob")
    position = event.completion_probabilities[0]
    return score(position.logprob, position.top_logprobs, count)


def score(logprob: float, alternatives: Sequence[Alternative], count: int) -> Score:
    top = [(other.id, other.logprob if other.logprob > IMPOSSIBLE else -inf) for other in alternatives[:count]]
    return Score(logprob if logprob > IMPOSSIBLE else -inf, top)
