"""A request's sampling settings, in the terms that engines are given."""

from hashlib import blake2b

from msgspec.structs import replace

from tokenway.backends import Sampling
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import LogprobsMode, Request, SamplingChoices


def settle(request: Request, defaults: SamplingChoices) -> Sampling:
    """Takes each setting from the request, or else from the model's `defaults`. The seed is left to `seeded`.

    A setting that neither gives keeps the default of `Sampling`, which has no effect on the distribution.
    """
    chosen = defaults.given() | request.sampling.given()
    chosen.pop("max_tokens", None)  # a model's defaults may have it too
    if chosen.get("top_k") == -1:  # clients write "no limit" as -1 or 0, and engines are given 0
        chosen["top_k"] = 0
    if chosen.get("top_p") == 0:  # keeps the best token alone, and some engines refuse a zero
        chosen.update(top_p=1.0, top_k=1)
    return Sampling(**chosen, logit_bias=request.logit_bias)


def seeded(sampling: Sampling, seed: int | None, choice: int) -> Sampling:
    """Gives each choice a seed of its own. Hashing keeps seed 7's second choice from being seed 8's first."""
    if seed is None:
        return sampling
    if choice:  # the first keeps the client's seed, so it is the answer that `n: 1` would give
        seed = int.from_bytes(blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())
    return replace(sampling, seed=seed % 2**63)


def wants_processed_logprobs(request: Request, default: LogprobsMode, *, is_steered: bool) -> bool:
    """Whether the answer's logprobs are to be those of the distribution that it is sampled from."""
    if request.top_logprobs is None or (request.logprobs_mode or default) == "raw_logprobs":
        return False
    if is_steered:  # the gateway writes some tokens of such an answer, and samples others from changed distributions
        cause = "processed logprobs cannot go with a constraint, a forced or strict tool, `min_tokens` or a budget"
        raise bad_field("logprobs_mode", cause, code="unsupported")
    return True
