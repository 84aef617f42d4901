"""Reads Mistral's tekken.json: control tokens first, then tiktoken's ranks."""

from functools import partial

import msgspec
from msgspec import Struct
from tokenizers import Regex

from tokenway.gateway.text.loading.native.ranks import build_from_ranks, spell_ranks
from tokenway.gateway.text.loading.native.vocabulary import UnsupportedError, Vocabulary
from tokenway.gateway.text.loading.splitting import Splitting

# Files up to v7 may leave their control tokens out, and then have these.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


class _Config(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(Struct):
    rank: int
    token_bytes: bytes


class _Control(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_Control] | None = None


def read_tekken(data: bytes) -> Vocabulary:
    file = msgspec.json.decode(data, type=_Tekken)
    controls = _controls(file)
    size = file.config.default_vocab_size - len(controls)  # the file lists more tokens than the model has
    if [token.rank for token in file.vocab[:size]] != list(range(size)):
        raise ValueError("some of its ranks are missing")
    try:
        Regex(file.config.pattern)
    except Exception:  # the library raises no narrower type
        raise UnsupportedError("its split pattern does not compile") from None
    pieces = spell_ranks(token.token_bytes for token in file.vocab[:size])
    special_ids = {name: controls.index(text) for name, text in _SPECIAL_TOKENS.items() if text in controls}
    return Vocabulary(
        pieces=controls + pieces,
        control_ids=range(len(controls)),
        special_ids=special_ids,
        end_ids=[i for i, text in enumerate(controls) if text == "</s>"],
        adds_bos=True,
        build=partial(build_from_ranks, pieces, Splitting((file.config.pattern,))),
    )


def _controls(file: _Tekken) -> list[str]:
    if file.special_tokens is not None:
        named = {token.rank: token.token_str for token in file.special_tokens}
    elif file.config.version in _EARLY_VERSIONS:
        named = dict(enumerate(_EARLY_CONTROLS))
    else:
        raise ValueError("it does not list its special tokens")
    return [named.get(i, f"<SPECIAL_{i}>") for i in range(file.config.default_num_special_tokens)]
