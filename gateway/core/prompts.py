"""Chats, text and ids to the prompts that a model is given."""

from collections.abc import Sequence

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.errors import ContextLengthError, bad_field
from tokenway.gateway.limits import MAX_COUNTED_CHARACTERS
from tokenway.gateway.schema import Chat, Prompt
from tokenway.gateway.text.tokens.detokenizer import Detokenizer

Input = Chat | str | Sequence[int]


def make_prompt(
    model: ServedModel,
    given: Input,
    param: str = "prompt",
    *,
    add_special_tokens: bool = True,  # to text; a chat has those of its template
    echo: bool = False,
    last: int | None = None,  # only this many tokens at its end are kept
    counting: bool = False,  # it is only to be counted or shown, so it may be empty or overflow the context
) -> Prompt:
    opening = ""
    if isinstance(given, Chat):
        rendered = model.format.render(given)
        given, opening, param, add_special_tokens = rendered.text, rendered.opening, "messages", False
    if isinstance(given, str):
        if not (counting or last) or len(given) > MAX_COUNTED_CHARACTERS:
            check_text_length(model, given, param)
        ids: Sequence[int] = model.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        text = model.tokenizer.controls.unmask(given)
    else:
        check_ids(model, given, param)
        ids, text = given, None
    if last and len(ids) > last:
        ids = ids[-last:]
        text = text and model.tokenizer.spell(ids).decode(errors="replace")
    if not (ids or counting):
        raise bad_field(param, "is empty, and the model needs at least one token to start from")
    if not counting and (limit := model.fleet.context_length) and len(ids) > limit:
        raise _overflow(param, limit, len(ids))
    affinity = len(model.tokenizer.encode(opening)) if opening and model.fleet.routes_by_prefix else None
    text, offsets = _spelled(model, ids, text) if echo else (text or "", [])
    return Prompt(ids, text, offsets, affinity)


def check_ids(model: ServedModel, ids: Sequence[int], param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.tokenizer.size:
        raise bad_field(param, f"this model's token ids go from 0 to {model.tokenizer.size - 1}")


def check_room(model: ServedModel, prompt_tokens: int, answer_tokens: int, param: str) -> None:
    limit = model.fleet.context_length
    if limit is not None and prompt_tokens + answer_tokens > limit:
        parts = f"{{}} ({prompt_tokens} in the prompt, {answer_tokens} for the answer)"
        raise _overflow(param, limit, prompt_tokens + answer_tokens, parts)


def check_text_length(model: ServedModel, text: str, param: str) -> None:
    """Tokenizing megabytes takes seconds, which is wasted if even the longest tokens would not fit."""
    limit = model.fleet.context_length
    if limit and len(text) > 8 * limit and (fewest := len(text) // model.tokenizer.longest_token) > limit:
        raise _overflow(param, limit, fewest, "at least {}")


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
