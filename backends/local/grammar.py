"""Constrained output, through llguidance."""

import re
from collections.abc import Sequence

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenway.backends.interface import Constraint, RequestError, Vocabulary
from tokenway.backends.json_schema import subschemas
from tokenway.backends.patterns import MAX_SHORTEST_MATCH, measure

MAX_MESSAGE_LENGTH = 500
_STRING_OR_BLANKS = re.compile(rb'("(?:\\.?|[^"\\])*+"?)|[ \t\r\n]+', re.DOTALL)  # the last string may be unfinished


class Grammar:
    """How far one answer has come in its constraint."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int, stop_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._stop_ids = [token for token in stop_ids if 0 <= token < vocabulary_size]
        self.allowed = np.zeros(vocabulary_size, np.bool_)
        self.finished = False  # the answer is whole, and nothing can be added
        self.forced: int | None = None  # the next token, where only one is allowed

    def allows(self, token: int) -> bool:
        return token < len(self.allowed) and bool(self.allowed[token])

    def roll_back(self, count: int) -> None:
        self._matcher.rollback(count)
        self.consume([])

    def consume(self, tokens: Sequence[int]) -> None:
        matcher = self._matcher
        matcher.consume_tokens(list(tokens))
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise refusal(matcher.get_error())
        self.allowed = np.unpackbits(bits, count=len(self.allowed), bitorder="little").view(np.bool_)
        self.finished = not self.allowed.any()
        if matcher.is_accepting():
            self.allowed[self._stop_ids] = True
        elif self.finished:
            raise refusal("no token of this model continues the answer")
        self.forced = int(self.allowed.argmax()) if np.count_nonzero(self.allowed) == 1 else None


class GrammarCompiler:
    """Building one, and compiling with it, take up to a second: both belong on a worker thread."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._tokenizer = LLTokenizer(TokenizerWrapper(TokenTable(vocabulary, size)))

    def compile(self, constraint: Constraint, generated: Sequence[int], stop_ids: frozenset[int]) -> Grammar:
        try:
            source = grammar_source(constraint)
        except ValueError as error:
            raise refusal(str(error)) from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        grammar = Grammar(matcher, self._size, stop_ids)
        begun = list(generated[constraint.start :])
        if begun and constraint.kind == "json_schema" and matcher.validate_tokens(begun) < len(begun):
            self._consume_respaced(grammar, matcher, b"".join(map(self._vocabulary.token_bytes, begun)))
        else:
            grammar.consume(begun)
        return grammar

    def _consume_respaced(self, grammar: Grammar, matcher: LLMatcher, text: bytes) -> None:
        """Take up JSON that another engine began, whose grammar allows other white space than this one."""
        spaced = _STRING_OR_BLANKS.sub(lambda match: match[1] or b" ", text).lstrip()
        tokens = self._tokenizer.tokenize_bytes(spaced)
        if matcher.validate_tokens(tokens) == len(tokens):
            grammar.consume(tokens)
        else:  # the grammar allows no space after the whole value
            grammar.consume(self._tokenizer.tokenize_bytes(spaced.rstrip()))
            if not matcher.is_accepting():
                raise refusal("the answer so far does not fit it")
            grammar.finished = True


class TokenTable:
    """A vocabulary in the shape that llguidance reads. Its end token is made up: each request has its own stop ids."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.tokens = [*map(vocabulary.token_bytes, range(size)), b"<end>"]
        self.bos_token_id = None
        self.eos_token_id = size
        special = vocabulary.control_ids | vocabulary.end_ids
        self.special_token_ids = [size, *(token for token in special if token < size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode_plain(text.decode())


def grammar_source(constraint: Constraint) -> str:
    match constraint.kind:
        case "json_schema":
            for schema in subschemas(msgspec.json.decode(constraint.source)):
                check_length(str(schema.get("pattern", "")), schema.get("minLength"))
            # As overrides, these win over an `x-guidance` key in the schema, which could switch checks off.
            return LLMatcher.grammar_from_json_schema(
                constraint.source,
                overrides={"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "lenient": False, "coerce_one_of": False},
            )
        case "regex":
            check_length(constraint.source)
            return LLMatcher.grammar_from_regex(constraint.source)
        case "choice":
            choices = msgspec.json.decode(constraint.source, type=list[str])
            if not choices:
                raise ValueError("there is nothing to choose from")
            literals = (msgspec.json.encode(choice).decode().replace("\x7f", r"\u007f") for choice in choices)
            return LLMatcher.grammar_from_lark(f"start: {' | '.join(literals)}")


def check_length(pattern: str, min_length: object = None) -> None:
    """llguidance would spend seconds writing out all that such a pattern forces."""
    if max(measure(pattern).shortest, min_length if isinstance(min_length, int | float) else 0) > MAX_SHORTEST_MATCH:
        raise ValueError(f"it allows no text shorter than {MAX_SHORTEST_MATCH:,} characters")


def refusal(cause: str) -> RequestError:
    return RequestError(f"the constraint cannot be enforced: {' '.join(cause.split())[:MAX_MESSAGE_LENGTH]}")
