"""Which tokens end a turn. A GGUF file lists one or two, so llama.cpp knows the rest by their text, as we do."""

from collections.abc import Mapping

_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
)
# The file's own id for each of these roles counts, or failing that a token with one of the usual texts.
_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def find_end_ids(ids: Mapping[str, int], roles: Mapping[str, int], *, ordinary: set[int]) -> frozenset[int]:
    endings = {text: ids[text] for text in _ENDINGS if text in ids}
    if {"<|return|>", "<|call|>"} <= endings.keys() or {"<|calls|>", "<|flush|>"} <= endings.keys():
        endings.pop("<|end|>", None)  # it ends one of the several messages in a turn
    if endings.get("</s>") in ordinary or "<|tool_response>" in endings:
        endings.pop("</s>", None)  # to Qwen and Gemma it is an HTML tag
    found = set(endings.values())
    for role, texts in _ROLES.items():
        found.update([roles[role]] if role in roles else [ids[text] for text in texts if text in ids][:1])
    return frozenset(found)
