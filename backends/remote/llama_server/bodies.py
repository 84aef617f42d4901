"""The bodies that llama-server's /completion is sent, less their prompts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenway.backends.interface import Constraint, TokenRequest, Vocabulary
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.errors import unenforceable
from tokenway.backends.remote.llama_server.schemas import llama_server_schema

RANDOM_SEED = 2**32 - 1  # asks for a random one, so every seed is below it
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


def sampling_body(request: TokenRequest, vocabulary: Vocabulary, context_length: int) -> dict[str, Any]:
    """Every setting of the request but the seed, the length and the grammar."""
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
    placeholders = [token for image in request.images for token in ids[image.start : image.end]]
    return Counter(ids) - Counter(placeholders)


def forcing_body(token: int, alternatives: int) -> dict[str, Any]:
    """Asks for `token` alone, with the logprobs of so many alternatives."""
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
    bias = []
    for place, token in enumerate(run):
        refund = penalty * counts[token]  # the server penalises the prompt's tokens too
        bias.append((token, FORCE * (len(run) - place) + refund))
    return {
        "n_predict": len(run),
        "samplers": ["penalties", "top_k"],
        "logit_bias": bias,
        "frequency_penalty": penalty,
        "presence_penalty": 0,
        "repeat_penalty": 1,
        "repeat_last_n": context_length,
    }


def grammar_body(constraint: Constraint, alphabet: Alphabet) -> dict[str, Any]:
    """The fields that ask for a constraint. Raises RequestError for one that must not be sent."""
    if constraint.kind == "json_schema":
        return {"json_schema": llama_server_schema(constraint.source, alphabet)}
    if constraint.kind == "choice":
        choices = msgspec.json.decode(constraint.source, type=list[str])
        alphabet.require("".join(choices))
        return {"grammar": "root ::= " + " | ".join(map(_literal, choices))}
    raise unenforceable("a regular expression")


def _literal(text: str) -> str:
    """`text` as a string in a grammar, with every character escaped."""
    escaped = "".join(f"\\U{ord(character):08x}" for character in text)
    return f'"{escaped}"'
