"""A script: what each publisher's own code makes of its file. Files and texts come on stdin, as JSON."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

# From tokenization_kimi.py, in Kimi K2's repository.
KIMI_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}*{KIMI_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}+{KIMI_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def mistral(path, texts, chat):
    whole = MistralTokenizer.from_file(path)
    tokenizer = whole.instruct_tokenizer.tokenizer
    return {
        "ids": [tokenizer.encode(text, bos=True, eos=False) for text in texts],
        "size": tokenizer.n_words,
        "controls": {tokenizer.id_to_piece(i): i for i in {tokenizer.unk_id, *tokenizer.special_ids}},
        "end_ids": [tokenizer.eos_id],
        "chat": whole.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens,
    }


def llama(path, texts, chat):
    tokenizer = import_module(f"llama_models.{path.parent.name}.tokenizer").Tokenizer(path)
    return {
        "ids": [tokenizer.encode(text, bos=True, eos=False) for text in texts],
        "size": tokenizer.n_words,
        "controls": tokenizer.special_tokens,
        "end_ids": tokenizer.stop_tokens,
    }


def qwen(path, texts, chat):
    for name in ("dashscope", "dashscope.tokenizers"):  # their __init__ files import a whole API client
        search = find_spec(name).submodule_search_locations
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = search
    module = import_module("dashscope.tokenizers.qwen_tokenizer")
    tokenizer = module.QwenTokenizer(path)
    controls = {text: i for i, text in module.SPECIAL_TOKENS}
    return {
        "ids": [tokenizer.encode(text, allowed_special=set()) for text in texts],
        "size": max(controls.values()) + 1,
        "controls": controls,
        "end_ids": [controls["<|endoftext|>"], controls["<|im_end|>"]],
    }


def kimi(path, texts, chat):
    ranks = import_module("llama_models.tokenizer_utils").load_bpe_file(path)
    encoding = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return {"ids": [encoding.encode(text) for text in texts]}


if __name__ == "__main__":
    question = json.load(sys.stdin)
    readers = {"mistral": mistral, "llama": llama, "qwen": qwen, "kimi": kimi}
    answers = {
        name: readers[reader](Path(path), question["texts"], question["chat"])
        for name, (reader, path) in question["files"].items()
    }
    json.dump(answers, sys.stdout)
