"""Puts sampling settings in the terms of one vLLM, and refuses those that it would reject or die of."""

from typing import Any

from tokenway.backends.interface import TokenRequest
from tokenway.backends.remote.errors import unsupported
from tokenway.backends.remote.vllm.wire import Grammar

MAX_TEMPERATURE = 2
# Past these a GPU worker raises, which ends the whole engine: see its v1/worker/gpu/sample/logit_bias.py.
MAX_LISTED_IDS = 1_024  # in `logit_bias` or `allowed_token_ids`
MAX_BARRED_IDS = 96  # stop ids under `min_tokens`: 128, less room for those that vLLM adds
DECISIVE = 100  # a bias of this size forces or bars its token
_SPECULATES = "this model's engine decodes speculatively"


def check_sampling(request: TokenRequest) -> None:
    sampling = request.sampling
    if sampling.temperature > MAX_TEMPERATURE:
        raise unsupported("temperature", f"this model's engine takes at most {MAX_TEMPERATURE}")
    if len(sampling.logit_bias) > MAX_LISTED_IDS:
        reason = f"this model's engine takes at most {MAX_LISTED_IDS:,} entries, counting stop tokens that are barred"
        raise unsupported("logit_bias", reason)


def sampling_fields(request: TokenRequest, vocabulary_size: int, grammar: Grammar | None) -> dict[str, Any]:
    """Every setting but the seed and the length. One left out would come from the model's generation_config.json."""
    sampling = request.sampling
    fields = {
        "structured_outputs": grammar,
        "logprobs": request.top_logprobs,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k if sampling.top_k < vocabulary_size else 0,
        "min_p": sampling.min_p,
        "logit_bias": dict(sampling.logit_bias) or None,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": request.constraint is None,  # a finished grammar may end on the engine's own EOS
    }
    if not sampling.top_p:  # vLLM refuses 0, which keeps the best token alone
        fields |= {"top_p": 1.0, "top_k": 1}
    if request.step_tokens > 1:
        fields["stream_interval"] = request.step_tokens
    return fields


def speculative_fields(request: TokenRequest, *, takes_top_k: bool) -> dict[str, Any]:
    """The settings to change for a vLLM that speculates, which takes no `min_p` and no `logit_bias`."""
    sampling = request.sampling
    fields: dict[str, Any] = {"min_p": 0.0, "logit_bias": None}
    is_greedy = not sampling.temperature or sampling.top_k == 1 or not sampling.top_p
    if is_greedy:
        fields |= {"temperature": 0, "top_k": 0}
    elif sampling.top_k and not takes_top_k:
        raise unsupported("top_k", f"{_SPECULATES} on what may be a CPU, and takes only 0 or 1")
    elif sampling.min_p:
        raise unsupported("min_p", f"{_SPECULATES}, and takes only 0")
    return fields | _in_place_of_bias(request)


def _in_place_of_bias(request: TokenRequest) -> dict[str, Any]:
    """Other settings that do what the request's bias does. There are some only for a bias that forces or bars."""
    bias = {token: value for token, value in request.sampling.logit_bias.items() if value}
    if not bias:
        return {}
    if request.constraint:  # together they could leave no token
        raise unsupported("logit_bias", f"{_SPECULATES}, and takes none under a constraint")

    favoured = [token for token, value in bias.items() if value > 0]
    if favoured and all(bias[token] >= DECISIVE for token in favoured):
        return {"allowed_token_ids": favoured}
    only_bars = max(bias.values()) <= -DECISIVE
    bars_every_stop_id = request.stop_ids <= bias.keys()
    if only_bars and bars_every_stop_id and len(bias) <= MAX_BARRED_IDS:
        return {"stop_token_ids": list(bias), "min_tokens": request.max_tokens}
    raise unsupported("logit_bias", f"{_SPECULATES}, and takes only {DECISIVE}, or -{DECISIVE} on every stop token")
