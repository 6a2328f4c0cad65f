"""GGUF files with Llama 3's shapes and random weights, and llama.cpp's speed on them."""

import json
import shutil
import statistics
import subprocess

import gguf
import numpy as np

from tests.llm import tiny

NAME = "llama.cpp"
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SIZES = {
    "1B": dict(zip(_KEYS, (2048, 8192, 16, 32, 8, 128256), strict=True), tied=True),
    "8B": dict(zip(_KEYS, (4096, 14336, 32, 32, 8, 128256), strict=True), tied=False),
    "small": dict(zip(_KEYS, (256, 512, 1, 4, 2, 512), strict=True), tied=True),
}
# Where a block keeps its f16 scales, and values that give weights a mean near 0 and a spread near 0.02.
_SCALES = {"Q4_0": (0, [4e-3]), "Q4_K": (0, [1e-4, 7.5e-4]), "Q6_K": (208, [1.5e-5])}


def _format(kind, name, layer, sizes):
    """The mix that `llama-quantize` chooses."""
    layers = sizes["num_hidden_layers"]
    is_head = name == ("token_embd" if sizes["tied"] else "output")
    is_sensitive = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    is_wider = is_head or (kind == "Q4_K_M" and name in ("attn_v", "ffn_down") and is_sensitive)
    return "F16" if kind == "f16" else "Q6_K" if is_wider else kind.removesuffix("_M")


def _random_rows(rng, shape, format):
    if format == "F16":
        return rng.normal(0, 0.02, 4096).astype(np.float16)[rng.integers(0, 4096, shape, np.uint16)]
    (block, size), (start, scales) = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]], _SCALES[format]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // block, size), np.uint8)
    signs = rng.choice(np.float16([-1, 1]), (*blocks.shape[:2], 1))
    blocks[..., start : start + 2 * len(scales)] = (signs * np.float16(scales)).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def write_model(path, size, kind):
    sizes, rng, writer = SIZES[size], np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    tiny.add_sizes(writer, {**sizes, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 5e5})
    writer.add_tokenizer_model("no_vocab")
    width, inner, layers, heads, shared, vocabulary = map(sizes.get, _KEYS)
    block = {"attn_q": (width, width), "attn_output": (width, width), "ffn_down": (width, inner)}
    block |= dict.fromkeys(("attn_k", "attn_v"), (width // heads * shared, width))
    block |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)) | dict.fromkeys(("attn_norm", "ffn_norm"))
    tables = dict.fromkeys(["token_embd"] + ["output"] * (not sizes["tied"]), (vocabulary, width))
    groups = [("", 0, tables | {"output_norm": None}), *((f"blk.{n}.", n, block) for n in range(layers))]
    for prefix, layer, shapes in groups:
        for name, shape in shapes.items():
            format = "F32" if shape is None else _format(kind, name, layer, sizes)
            data = np.ones(width, np.float32) if shape is None else _random_rows(rng, shape, format)
            writer.add_tensor(f"{prefix}{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[format])
    tiny.finish(writer)
    return path


def seconds(path, prompt, new, depth, small):
    """The median for a prompt, or for new tokens after `depth` others. None without `llama-bench` on the PATH."""
    if shutil.which("llama-bench") is None:
        return None
    options = {"-m": path, "-p": prompt, "-n": new, "-d": depth, "-ngl": 99, "-fa": 1, "-r": 1 if small else 12}
    command = ["llama-bench", "-o", "jsonl", *(str(part) for pair in options.items() for part in pair)]
    result = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert small or ("Vulkan" in result["backends"] and result["gpu_info"]), "llama.cpp did not run on a Vulkan GPU"
    return statistics.median(result["samples_ns"]) / 1e9
