"""A request in the gateway's own terms. Every dialect decodes to these."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from tokenway.backends import Constraint, Image, Score

TokenLabels = Mapping[int, tuple[str, Sequence[int]]]  # by token id: its name on the wire, and its bytes

Temperature = Annotated[float, Meta(ge=0, le=100)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # 0 and -1 keep every token
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
CacheSalt = Annotated[str, Meta(max_length=1024)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
Priority = Literal["low", "normal", "high"]
Repetition = Annotated[float, Meta(ge=0.01, le=100)]


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool = False  # a call that the model chooses to make must fit it too

    def signature(self) -> dict[str, Any]:
        """What the model is told of it."""
        told = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in told.items() if value is not None}


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str  # a JSON object, as text that is known to parse
    id: str = ""


class Attachment(Struct, frozen=True):
    """A part of a message that is not text, as the client gave it."""

    type: str  # the dialect's name for it
    param: str  # its place in the request
    essential: bool  # the request makes no sense without it
    url: str | None = None  # or bare base64. Only an image has one
    detail: str | None = None


class Joint(Struct, frozen=True):
    """What stands between two parts, unless one of them becomes an image: then it is for the template to say."""

    text: str


# A dialect gives texts, joints and attachments. The core makes each attachment an image or a note, before rendering.
Part = str | Joint | Attachment | Image


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    token_ids: Sequence[int] | None = None  # of an earlier answer, as the client was given them
    trajectory_digest: str | None = None  # likewise: it stands for those ids and their prompt's
    parts: Sequence[Part] = ()  # in place of `content`, if that is not all text


class Toolset(Struct, frozen=True):
    tools: Sequence[Tool]
    mode: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # with "required": the one function that must be called
    parallel: bool = True


class Chat(Struct, frozen=True):
    messages: Sequence[Message]
    toolset: Toolset | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None  # "none" turns thinking off
    template_variables: Mapping[str, Any] = {}

    @property
    def is_all_text(self) -> bool:
        return not any(map(attrgetter("parts"), self.messages))


class SamplingChoices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What the client chose. None leaves a setting to the model's defaults."""

    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Repetition | None = None

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        settings: dict[str, Any] = to_builtins(self)
        return settings


class Request(Struct, frozen=True, kw_only=True):
    model: str
    input: Chat | Sequence[str | Sequence[int]]  # a conversation, or raw prompts
    stream: bool = False
    token_ids: bool = False  # the reply lists them
    n: int = 1
    max_tokens: int | None = None
    clips_max_tokens: bool = False  # one that overflows the context is cut to fit, and not refused
    reasoning_budget: int | None = None  # after this many tokens, a thinking block is closed for the model
    sampling: SamplingChoices = SamplingChoices()
    seed: int | None = None
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    add_special_tokens: bool = True  # whether a raw text prompt gets the tokenizer's BOS
    top_logprobs: int | None = None  # None asks for no logprobs
    logprobs_mode: LogprobsMode | None = None  # None leaves it to the model's setting
    echo: bool = False  # return the prompt, with its logprobs if any are asked for
    prompt_logprobs: int | None = None  # score the prompt with this many alternatives, with or without `echo`
    min_tokens: int = 0  # until then, neither an end of turn nor a stop string ends the answer
    keeps_stop_string: bool = False  # in the content
    hides_control_tokens: bool = False  # they add no text to the content, and keep their entries
    prompt_limit: int | None = None  # a longer prompt loses its start; -1 is the room that the answer leaves
    suffix: str | None = None  # what follows the text that a raw prompt's answer is to fill in
    constraint: Constraint | None = None
    field_names: Mapping[str, str] = {}  # what the client calls the fields that errors name, where that differs


class Prompt(Struct, frozen=True):
    """A prompt as the model is given it."""

    ids: Sequence[int]
    text: str = ""
    offsets: Sequence[int] = ()  # with `echo`: where each token starts in `text`
    affinity: int | None = None  # how many leading tokens identify the conversation, where that is known
    images: Sequence[Image] = ()
    first_image: bytes = b""  # the digest of one that belongs to those leading tokens
    ends_in_thought: bool = False  # the client has written the start of the model's reasoning
    extends: bool | None = None  # in a rollout: it begins with the last answer's prompt and ids. None with no answer


class ScoredCandidate(Struct, frozen=True):
    ids: Sequence[int]
    scores: Sequence[Score]


class Usage(Struct, gc=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
