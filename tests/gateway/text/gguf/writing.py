"""Small GGUF files, and llama.cpp's reading of them."""

import gguf
import llama_cpp
from tokenizers import pre_tokenizers

AWKWARD = "I'LL say it's camelCase, HTTPServer\n\n1234567 + 89;\r\n\t/a/b.txt ?!\n/ 你好，世界 かな é $x 😀  \n   end  "
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def write_gguf(path, *, extra=(), templates=None, metadata=None, **fields):
    """A byte-level vocabulary, followed by the `extra` pairs of a token and its type."""
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": [*BYTES, "ab"], "merges": ["a b"], **fields}
    fields.setdefault("token_type", [NORMAL] * len(fields["tokens"]) + [kind for _, kind in extra])
    fields["tokens"] = fields["tokens"] + [text for text, _ in extra]
    writer = gguf.GGUFWriter(path, "llama")
    keys = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
    for key, value in (keys | (metadata or {})).items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    if templates:
        writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_cpps(path):
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    return llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
