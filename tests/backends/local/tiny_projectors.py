"""Tiny GGUF models that see, with random weights, and llama.cpp's own reading of a prompt with images."""

import ctypes
import io
from contextlib import ExitStack

import gguf
import llama_cpp
import numpy as np
import PIL.Image
from llama_cpp import mtmd_cpp as mtmd

from tests.backends.local.test_llama_cpp import LLAMA, NORM, SQUARE, WIDTH

PATCH = (WIDTH, 3, 2, 2)
LAYER = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"], SQUARE)
TOWER = {f"v.blk.0.{name}.weight": shape for name, shape in (LAYER | {"ln1": NORM, "ln2": NORM}).items()}
TOWER |= {f"v.blk.0.{name}.bias": NORM for name in LAYER} | {"v.patch_embd.weight": PATCH}
PROJECTORS = {
    "qwen2vl_merger": {"v.patch_embd.weight.1": PATCH, "mm.0.weight": (WIDTH, 4 * WIDTH), "mm.2.weight": SQUARE}
    | {"mm.0.bias": NORM, "mm.2.bias": NORM},
    "gemma3": {"v.position_embd.weight": (32 * 32, WIDTH), "mm.input_projection.weight": SQUARE}
    | {"mm.soft_emb_norm.weight": NORM},
}


def write_model(folder, projector):
    """Its tokens are bytes. Returns the paths of the model and its projector."""
    architecture = "qwen2vl" if projector == "qwen2vl_merger" else "llama"
    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture)
    sizes = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 2, "attention.head_count": 2}
    for key, number in (sizes | {"context_length": 1024}).items():
        writer.add_uint32(f"{architecture}.{key}", number)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list([*(f"<0x{byte:02X}>" for byte in range(256)), "<end>"])
    writer.add_token_types([gguf.TokenType.BYTE] * 256 + [gguf.TokenType.CONTROL])
    layers = {f"blk.{layer}.{name}.weight": shape for layer in (0, 1) for name, shape in LLAMA.items()}
    _finish(writer, {"token_embd.weight": (257, WIDTH), "output_norm.weight": NORM} | layers)

    writer = gguf.GGUFWriter(folder / "mmproj-tiny.gguf", "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(projector)
    for key, number in (sizes | {"block_count": 1, "projection_dim": WIDTH, "image_size": 64, "patch_size": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    _finish(writer, TOWER | PROJECTORS[projector])
    return folder / "tiny.gguf", folder / "mmproj-tiny.gguf"


def _finish(writer, shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        is_scale = shape == NORM and name.endswith("weight")
        writer.add_tensor(name, 0.15 * random.standard_normal(shape, np.float32) + np.float32(is_scale))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_whole(model, projector, parts):
    """The logprobs after these strings and pictures, and their length in tokens, by mtmd's helper in a new context."""
    with ExitStack() as stack:

        def own(pointer, free):
            stack.callback(free, pointer)
            return pointer

        params, settings = llama_cpp.llama_model_default_params(), mtmd.mtmd_context_params_default()
        weights = own(llama_cpp.llama_model_load_from_file(bytes(model), params), llama_cpp.llama_model_free)
        params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = settings.n_threads = 1
        settings.warmup = False
        context = own(llama_cpp.llama_init_from_model(weights, params), llama_cpp.llama_free)
        vision = own(mtmd.mtmd_init_from_file(bytes(projector), weights, settings), mtmd.mtmd_free)
        bitmaps = []
        for picture in [PIL.Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]:
            pixels = np.ctypeslib.as_ctypes(np.array(picture).ravel())
            bitmaps.append(own(mtmd.mtmd_bitmap_init(*picture.size, pixels), mtmd.mtmd_bitmap_free))
        text = b"".join(mtmd.mtmd_default_marker() if isinstance(part, bytes) else part.encode() for part in parts)
        prompt = mtmd.mtmd_input_text(text, len(text), False, True)
        chunks = own(mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_chunks_free)
        assert not mtmd.mtmd_tokenize(vision, chunks, prompt, (ctypes.c_void_p * len(bitmaps))(*bitmaps), len(bitmaps))
        assert not mtmd.mtmd_helper_eval_chunks(vision, context, chunks, 0, 0, 512, True, llama_cpp.llama_pos())
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (257,))
        return logits - np.logaddexp.reduce(logits), mtmd.mtmd_helper_get_n_tokens(chunks)
