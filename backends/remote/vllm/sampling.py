"""Puts sampling settings in the terms of one vLLM, and refuses those that it would reject or die of."""

import re
from typing import Any

from tokenway.backends.interface import TokenRequest
from tokenway.backends.remote.errors import unsupported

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
        cause = f"this model's engine takes at most {MAX_LISTED_IDS:,} entries, counting stop tokens that are held back"
        raise unsupported("logit_bias", cause)


def runs_on_gpu(metrics: bytes | bytearray) -> bool:
    """vLLM does not name its device. The best sign is the block size of its cache, which is 128 or 256 on a CPU."""
    size = re.search(rb'^vllm:cache_config_info.*[{,]block_size="(\d+)"', metrics, re.MULTILINE)
    return size is not None and int(size[1]) not in (128, 256)


def speculative_fields(request: TokenRequest, *, takes_top_k: bool) -> dict[str, Any]:
    """A speculating vLLM takes no `min_p` and no `logit_bias`. A bias that forces or bars has other spellings."""
    sampling, fields = request.sampling, dict[str, Any](min_p=0.0, logit_bias=None)
    if not sampling.temperature or sampling.top_k == 1 or not sampling.top_p:
        fields |= {"temperature": 0, "top_k": 0}
    elif sampling.top_k and not takes_top_k:
        raise unsupported("top_k", f"{_SPECULATES} on what may be a CPU, and takes only 0 or 1")
    elif sampling.min_p:
        raise unsupported("min_p", f"{_SPECULATES}, and takes only 0")
    bias = {token: value for token, value in sampling.logit_bias.items() if value}
    if not bias:
        return fields
    if request.constraint:  # together they could leave no token
        raise unsupported("logit_bias", f"{_SPECULATES}, and takes none under a constraint")
    forced = [token for token, value in bias.items() if value >= DECISIVE]
    if forced and len(forced) == sum(value > 0 for value in bias.values()):
        return fields | {"allowed_token_ids": forced}
    if max(bias.values()) <= -DECISIVE and request.stop_ids <= bias.keys() and len(bias) <= MAX_BARRED_IDS:
        return fields | {"stop_token_ids": list(bias), "min_tokens": request.max_tokens}
    raise unsupported("logit_bias", f"{_SPECULATES}, and takes only {DECISIVE}, or -{DECISIVE} on every stop token")
