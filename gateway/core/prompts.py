"""Chats, text and ids to the prompts that a model is given."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import TypeVar

from tokenway.backends import Pair
from tokenway.gateway.core.images import place_images
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.rollouts.history import History
from tokenway.gateway.errors import ContextLengthError, bad_field
from tokenway.gateway.limits import MAX_COUNTED_TOKENS, MAX_ENTRIES, MAX_REQUEST_TOKENS, MAX_TEXT_CHARACTERS
from tokenway.gateway.schema import Chat, Images, Prompt
from tokenway.gateway.text.tokens.detokenizer import Detokenizer

T = TypeVar("T", Prompt, Pair)
Input = Chat | str | Sequence[int]
_PIECE_CHARACTERS = 64 * 1024
_TOKENS_PER_CUT = 64  # cutting a text in two adds far fewer tokens than this


def make_prompt(
    model: ServedModel,
    given: Input,
    param: str = "prompt",
    *,
    cache_salt: str | None = None,  # under which its texts are remembered for the next turn
    images: Images = MappingProxyType({}),  # of a chat
    history: History | None = None,  # of a chat, whose earlier answers then keep the ids that were generated
    add_special_tokens: bool = True,  # to text; a chat has those of its template
    echo: bool = False,
    last: int | None = None,  # only this many tokens at its end are kept
    counting: bool = False,  # it is only to be counted or shown, so it may be empty or overflow the context
) -> Prompt:
    chat, rendered, extends = given, None, None
    if isinstance(given, Chat):
        rendered = model.format.render(history.chat if history else given)
        given, param, add_special_tokens = rendered.text, "messages", False
    if isinstance(given, str):
        check_text_length(model, given, param, may_overflow=counting or bool(last))
        ids: Sequence[int]
        if history:
            ids, extends = history.encode(given)
        else:
            ids = model.tokenizer.encode(given, add_special_tokens=add_special_tokens, cache_salt=cache_salt)
        text = model.tokenizer.controls.unmask(given)
    else:
        check_ids(model, given, param)
        ids, text = given, None
    if last and len(ids) > last:
        ids, extends = ids[-last:], extends and False
        text = text and model.tokenizer.spell(ids).decode(errors="replace")
    if not (ids or counting):
        raise bad_field(param, "is empty, and the model needs at least one token to start from")
    if not counting and (limit := model.fleet.context_length) and len(ids) > limit:
        raise _overflow(param, limit, len(ids))
    affinity = None
    if rendered and model.fleet.routes_by_prefix and (opening := rendered.opening):
        affinity = len(model.tokenizer.encode(opening, cache_salt=cache_salt))
    text, offsets = _spelled(model, ids, text) if echo else (text or "", [])
    prompt = Prompt(ids, text, offsets, affinity, extends=extends)
    if rendered and rendered.images and isinstance(chat, Chat):
        return place_images(prompt, chat, [images[number] for number in rendered.images], model)
    return prompt


def check_ids(model: ServedModel, ids: Sequence[int], param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.tokenizer.size:
        raise bad_field(param, f"this model's token ids go from 0 to {model.tokenizer.size - 1}")


def check_room(model: ServedModel, prompt_tokens: int, answer_tokens: int, param: str) -> None:
    limit = model.fleet.context_length
    if limit is not None and prompt_tokens + answer_tokens > limit:
        parts = f"{{}} ({prompt_tokens} in the prompt, {answer_tokens} for the answer)"
        raise _overflow(param, limit, prompt_tokens + answer_tokens, parts)


def check_text_length(model: ServedModel, text: str, param: str, *, may_overflow: bool = False) -> None:
    """Tokenizing takes seconds for a few megabytes, and 150 bytes for each token. Refuse first what is hopeless."""
    limit = model.fleet.context_length or 0
    is_vast = len(text) > max(MAX_TEXT_CHARACTERS, 8 * limit)
    has_to_fit = limit and (is_vast or not may_overflow)
    if has_to_fit and len(text) > 8 * limit and (fewest := len(text) // model.tokenizer.longest_token) > limit:
        raise _overflow(param, limit, fewest, "at least {}")
    most = max(MAX_COUNTED_TOKENS, limit)
    if 4 * len(text) > most and len(text.encode()) > most and (fewest := _count_up_to(model, text, most)) > most:
        raise _overflow(param, limit or most, fewest, "at least {}")
    if is_vast:
        cause = f"has {len(text)} characters, and the limit is {max(MAX_TEXT_CHARACTERS, 8 * limit)}"
        raise bad_field(param, cause, code="context_length_exceeded")


def make_batch(items: Iterable[T], param: str) -> list[T]:
    """`items` are made one by one, so that no more than the limit is ever tokenized."""
    batch, tokens = [], 0
    for item in items:
        batch.append(item)
        if (tokens := tokens + len(item.ids)) > MAX_REQUEST_TOKENS:
            raise bad_field(param, f"the batch has more than {MAX_REQUEST_TOKENS} tokens in all: split it")
    return batch


def check_entries(entries: int, param: str, remedy: str) -> None:
    if entries > MAX_ENTRIES:
        raise bad_field(param, f"the reply would hold more than {MAX_ENTRIES} tokens and alternatives: {remedy}")


def _count_up_to(model: ServedModel, text: str, most: int) -> int:
    """No more than the tokens of `text`, counted in pieces until they exceed `most`."""
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        count += len(model.tokenizer.encode_continuation(text[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
        if count > most:
            break
    return count


def _spelled(model: ServedModel, ids: Sequence[int], text: str | None) -> tuple[str, list[int]]:
    """The text of `ids`, and where in it each one starts."""
    detokenizer = Detokenizer(model.tokenizer.bytes_of)
    pieces, offsets = zip(*map(detokenizer.add, ids), strict=True)
    spelled = "".join(pieces) + detokenizer.flush()
    if text is None or not spelled.endswith(text):  # offsets cannot point into text that the tokenizer normalised
        text = spelled
    added = len(spelled) - len(text)  # a BOS, or SentencePiece's leading space
    return text, [max(0, offset - added) for offset in offsets]


def _overflow(param: str, limit: int, needed: int, wording: str = "{}") -> ContextLengthError:
    cause = f"this model's maximum context length is {limit} tokens, and the request needs {wording.format(needed)}"
    return ContextLengthError(f"{param}: {cause}", param, limit=limit, needed=needed)
