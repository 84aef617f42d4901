"""/v1/completions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import UNSET, Struct, UnsetType

from tokenway.gateway.dialects.shared.decoding import raw_prompts
from tokenway.gateway.dialects.shared.logprobs import CompletionLogprobs, Translator
from tokenway.gateway.dialects.shared.settings import Settings, TopLogprobs
from tokenway.gateway.dialects.shared.usage import UsageReply, usage_reply
from tokenway.gateway.dialects.shared.writer import DONE, Writer, event
from tokenway.gateway.limits import MAX_PROMPTS
from tokenway.gateway.schema import Context, Delta, FinishReason, Request, Usage

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(Settings, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool | None = None

    suffix: str | None = None
    prompt_embeds: str | list[str] | None = None

    REFUSED: ClassVar[Mapping[str, tuple[object, str]]] = {
        **Settings.REFUSED,
        "suffix": ("", "write the model's fill-in-the-middle tokens in `prompt`"),
        "prompt_embeds": (None, "give `prompt` as text or ids"),
    }

    def request(self) -> Request:
        return self.build_request(
            raw_prompts(self.prompt, "prompt", MAX_PROMPTS),
            max_tokens=DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens,
            top_logprobs=self.logprobs,
            add_special_tokens=self.add_special_tokens is not False,
            field_names={"messages": "prompt", "top_logprobs": "logprobs"},
        )

    def writer(self, context: Context) -> "CompletionWriter":
        return CompletionWriter(context, self)


class CompletionChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None = None
    finish_reason: FinishReason | None = None
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    token_ids: Sequence[int] | UnsetType = UNSET


class CompletionReply(Struct, tag_field="object", tag="text_completion", gc=False):
    """A whole reply and a chunk have one shape."""

    id: str
    created: int
    model: str
    choices: Sequence[CompletionChoice]
    usage: UsageReply | UnsetType = UNSET


class CompletionWriter(Writer):
    def __init__(self, context: Context, body: CompletionBody) -> None:
        self._heading = f"cmpl-{context.id}", context.created, context.model
        self._prompts = context.prompts
        self._translator = Translator(context.spellings, with_ids=bool(body.return_token_ids))
        self._body = body
        self._begun: set[int] = set()

    def whole(self, choices: Sequence[Delta], usage: Usage) -> CompletionReply:
        written = [self._choice(delta, delta.finish) for delta in choices]
        return CompletionReply(*self._heading, written, usage_reply(usage))

    def chunk(self, delta: Delta) -> bytes:
        choice = self._choice(delta, None)
        has_news = choice.text or delta.entries or choice.token_ids or choice.prompt_token_ids
        events = event(CompletionReply(*self._heading, [choice])) if has_news else b""
        if delta.finish:
            events += event(CompletionReply(*self._heading, [CompletionChoice(delta.index, "", None, delta.finish)]))
        return events

    def closing(self, usage: Usage) -> bytes:
        if self._body.include_usage:
            return event(CompletionReply(*self._heading, [], usage_reply(usage))) + DONE
        return DONE

    def _choice(self, delta: Delta, finish: FinishReason | None) -> CompletionChoice:
        body = self._body
        prompt = self._prompts[delta.index // (body.n or 1)]
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        echoed = prompt if first and body.echo else None
        choice = CompletionChoice(delta.index, echoed.text + delta.content if echoed else delta.content, None, finish)
        if body.logprobs is not None:
            scores = delta.prompt_scores or ()
            choice.logprobs = self._translator.completion(delta.entries, len(prompt.text), echoed, scores)
        if body.return_token_ids:
            choice.prompt_token_ids, choice.token_ids = prompt.ids if first else UNSET, delta.ids
        return choice
