"""From a long conversation to its ids, beside transformers."""

import time
from collections.abc import Callable, Sequence
from typing import cast

from benchmarks.contest import Settings
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.prose import prose
from benchmarks.replies import WrongReplyError
from tests.support.engines import model_folder
from tokenway.gateway.schema import Chat, Message
from tokenway.gateway.text.formats.model_format import ModelFormat
from tokenway.gateway.text.loading.model_files import ModelFiles

PEER = "`apply_chat_template`"
TURNS = 20
QUESTION_WORDS, ANSWER_WORDS = 70, 280  # about 8,000 tokens by the last turn
CHATS = 10

Encode = Callable[[list[Message]], Sequence[int]]


async def template(settings: Settings) -> list[Comparison]:
    ours, theirs = _ours(), _transformers()
    followed: dict[str, list[float]] = {OURS: [], PEER: []}
    unseen: dict[str, list[float]] = {OURS: [], PEER: []}
    _race({OURS: ours, PEER: theirs}, [_conversation()])
    for _ in range(settings.repeats):
        for samples in (followed, unseen):
            chats = [_conversation() for _ in range(settings.sized(CHATS))]
            if samples is followed:
                for messages in chats:
                    for turn in range(1, TURNS):
                        ours(messages[: 2 * turn])
            for name, seconds in _race({OURS: ours, PEER: theirs}, chats).items():
                samples[name].append(seconds * 1000)
    return [
        Comparison("Template and tokenize turn 20 of 8,000 tokens", "ms of CPU", followed, [Target(PEER, 1 / 10)]),
        Comparison("The same, where this process saw no earlier turn", "ms of CPU", unseen),
    ]


def _race(encoders: dict[str, Encode], chats: list[list[Message]]) -> dict[str, float]:
    """Each one's CPU seconds for a chat."""
    seconds, ids = {}, {}
    for name, encode in encoders.items():
        began = time.process_time()
        ids[name] = [encode(messages) for messages in chats]
        seconds[name] = (time.process_time() - began) / len(chats)
    if ids[OURS] != ids[PEER]:
        raise WrongReplyError("tokenway's ids are not transformers'")
    return seconds


def _conversation() -> list[Message]:
    messages = [Message("system", "You are a helpful assistant.")]
    for _ in range(TURNS):
        messages += Message("user", prose(QUESTION_WORDS)), Message("assistant", prose(ANSWER_WORDS))
    return messages[:-1]


def _ours() -> Encode:
    files = ModelFiles(str(model_folder()))
    chat = ModelFormat(files.tokenizer, files.templates(None))
    return lambda messages: files.tokenizer.encode(chat.render(Chat(messages)).text, cache_salt="")


def _transformers() -> Encode:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder())

    def encode(messages: list[Message]) -> Sequence[int]:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        return cast(list[int], tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))

    return encode
