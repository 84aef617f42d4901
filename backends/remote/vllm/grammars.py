"""Puts a constraint in vLLM's terms."""

import msgspec

from tokenway.backends.interface import Constraint
from tokenway.backends.remote.alphabet import Alphabet
from tokenway.backends.remote.errors import unenforceable
from tokenway.backends.remote.pattern_checks import pattern_fault
from tokenway.backends.remote.vllm.schemas import vllm_schema
from tokenway.backends.remote.vllm.wire import Grammar

MAX_WHITESPACE = 20  # characters in a row between JSON tokens; unbounded, a model can pad until max_tokens


def grammars_for(constraint: Constraint, alphabet: Alphabet) -> list[Grammar]:
    """The ways to ask for a constraint, best first. Raises RequestError for one that must not be sent."""
    if constraint.kind == "regex":
        if fault := pattern_fault(constraint.source, alphabet):
            raise unenforceable(fault)
        return [{"regex": constraint.source}]
    if constraint.kind == "choice":
        choices = msgspec.json.decode(constraint.source, type=list[str])
        alphabet.require("".join(choices))
        return [{"choice": choices}]
    # Whitespace can be bounded only in a structural tag, which only vLLM's default grammar backend reads.
    schema = vllm_schema(constraint.source, alphabet)
    bounded = {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_WHITESPACE}
    tag = msgspec.json.encode({"type": "structural_tag", "format": bounded}).decode()
    return [{"structural_tag": tag}, {"json": constraint.source}]
