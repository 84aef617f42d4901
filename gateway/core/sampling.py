"""The one place where what a request leaves out is settled: the model's configured default, else no effect at all."""

from functools import lru_cache
from hashlib import blake2b

from msgspec.structs import replace

from tokenway.backends import Sampling
from tokenway.gateway.schema import Request, SamplingChoices


def settle(request: Request, defaults: SamplingChoices) -> Sampling:
    sampling = _settled(request.sampling, defaults)
    return replace(sampling, logit_bias=request.logit_bias) if request.logit_bias else sampling


@lru_cache(256)  # a client sends the same ones every time
def _settled(asked: SamplingChoices, defaults: SamplingChoices) -> Sampling:
    chosen = {
        name: value
        for choices in (defaults, asked)
        for name in SamplingChoices.__struct_fields__
        if (value := getattr(choices, name)) is not None
    }
    if chosen.get("top_k") == -1:
        chosen["top_k"] = 0
    if chosen.get("top_p") == 0:  # keeps the best token alone, and some engines refuse a zero
        chosen.update(top_p=1.0, top_k=1)
    return Sampling(**chosen)


def seeded(sampling: Sampling, seed: int | None, choice: int) -> Sampling:
    """Each choice has a seed of its own. Hashing keeps seed 7's second choice from being seed 8's first."""
    if seed is None:
        return sampling
    if choice:
        seed = int.from_bytes(blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())
    return replace(sampling, seed=seed % 2**63)
