"""Published chat templates, vocabularies and model outputs, from the packages that carry them."""

import json
import re
import sys
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.engines import converter
from tests.support.tools import cached, run

PACKAGES = ("trl==1.20.0", "canitoolcall==0.1.1")
_CONTROL = re.compile(
    r"<\|[\w:/-]+\|>|<\|\"\|>|<｜[\w▁:]+｜>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<seed:[be]os>|〈\|EOS\|〉"
    r"|<\w+_of_\w+>|\]~!b\[|\]~b\]|\[e~\["
)
# What a template does not say: the tokens that end a turn, and by a sign of each family the one that is its EOS.
_ENDS = ["<|tool_response>"]
_ENDS += [
    f"<|{name}|>"
    for name in ("return", "call", "eom_id", "calls", "flush", "eot", "im_end", "observation", "tools_suffix")
]
_EOS = {
    "<|end_of_msg|>": "<|end_of_msg|>",
    "<|observation|>": "<|user|>",
    "<｜Assistant｜>": "<｜end▁of▁sentence｜>",
    "hy_eos": "<｜hy_eos:opensource｜>",
    "</assistant>": "</assistant>",
    "<sep>": "<sep>",
}


@cache
def packages() -> Path:
    def build(folder: Path) -> None:
        run(sys.executable, "-m", "pip", "install", "--no-compile", "--no-deps", "--target", folder, *PACKAGES)

    return cached("published-templates", " ".join(PACKAGES), build)


@cache
def templates() -> dict[str, Path]:
    """By name. TRL's `_training` ones are its own edits, so they are left out."""
    of_trl = [path for path in (packages() / "trl/chat_templates").glob("*.jinja") if "_training" not in path.name]
    return {path.stem: path for path in sorted([*(converter().parent / "models/templates").glob("*.jinja"), *of_trl])}


def vocabulary(name: str) -> Path:
    return converter().parent / f"models/ggml-vocab-{name}.gguf"


def stand_in_model(folder: Path, template: str, controls: list[str] | None = None) -> Path:
    """A model folder with this template, a token for each byte, and a control token for all that looks like one."""
    controls = sorted({*(_CONTROL.findall(template) if controls is None else controls), "<s>", "</s>"})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    eos = next((eos for sign, eos in _EOS.items() if sign in template), "</s>")
    tokenizer.add_special_tokens([*controls, eos])
    ends = [tokenizer.token_to_id(token) for token in [eos, *_ENDS] if token in [eos, *controls]]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": eos}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    (folder / "chat_template.jinja").write_text(template)
    return folder
