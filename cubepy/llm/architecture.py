"""The sizes and options in which the families differ, and how Hugging Face's `config.json` gives them."""

from __future__ import annotations

from dataclasses import dataclass

from cubepy import nn
from cubepy.errors import ModelError, UnsupportedModelError
from cubepy.llm.rotary import Rotary, scaled_rotary
from cubepy.llm.settings import Settings

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), nn.functional.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), lambda x: nn.functional.gelu(x, approximate="tanh")),
    "gelu": nn.functional.gelu,
    "relu": nn.functional.relu,
}
_MAX_LAYERS, _MAX_HEAD_DIM = 4096, 65536  # so that a damaged number is not taken for a table's length
# Options that would change the results, with the value that turns each off.
_UNSUPPORTED = {"partial_rotary_factor": 1, "rope_interleaved": False, "is_causal": True, "llama_4_scaling": None}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_key_value_heads: int
    head_dim: int
    max_positions: int
    eps: float
    rotary: Rotary
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, with its own
    activation: str
    is_tied: bool  # whether the embedding table also gives the logits
    has_head_norms: bool  # on queries and keys
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool


def _refuse_options(settings: Settings) -> None:
    for key, off in _UNSUPPORTED.items():
        if (value := settings.values.get(key)) not in (None, off):
            raise UnsupportedModelError(f"{settings.source} sets `{key}` to {value!r}, which cubepy does not support")


def _windows(config: Settings, family: str) -> tuple[int | None, ...]:
    layers = config.count("num_hidden_layers")
    if layers > _MAX_LAYERS:
        raise ModelError(f"{config.source}: {layers} layers cannot be right")
    if family == "llama" or (not config.get("use_sliding_window", bool, False) and family != "mistral"):
        return (None,) * layers
    window = config.count("sliding_window", None) if "sliding_window" in config.values else 4096
    first = 0 if family == "mistral" else config.get("max_window_layers", int, 28)
    kinds = config.get(
        "layer_types", list, [("full_attention", "sliding_attention")[n >= first] for n in range(layers)]
    )
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise UnsupportedModelError(
            f"{config.source}: `layer_types` must be full_attention or sliding_attention for each of {layers} layers"
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _family(config: Settings) -> str:
    family: str = config.get("model_type", str)
    classes = config.get("architectures", list, [])
    is_other_task = any(not str(name).endswith("ForCausalLM") for name in classes)
    if family not in FAMILIES or is_other_task:
        raise UnsupportedModelError(
            f"{config.source} has the architecture {classes[0] if family in FAMILIES else family!r}. "
            f"cubepy.llm runs the causal language models of {', '.join(FAMILIES.values())}."
        )
    if quantization := config.get("quantization_config", dict, None):
        raise UnsupportedModelError(
            f"{config.source} has weights in the format {quantization.get('quant_method')!r}, which cubepy does not "
            'read. Load the original model with weights="int4", or a GGUF file of it.'
        )
    return family


def from_config(config: Settings) -> Architecture:
    """A missing key has the value that `transformers` gives it."""
    family = _family(config)
    scaling = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    rope = Settings(scaling, config.source)
    _refuse_options(config)
    _refuse_options(rope)
    if (activation := config.get("hidden_act", str, "silu")) not in ACTIVATIONS:
        raise UnsupportedModelError(
            f"{config.source} has the activation {activation!r}. cubepy.llm has {', '.join(ACTIVATIONS)}."
        )
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    shared = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", 128 if family == "qwen3" else width // heads)
    if heads % shared or head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
        raise ModelError(
            f"{config.source}: {heads} heads of {head_dim} features cannot share {shared} keys and turn in pairs"
        )
    longest = config.count("max_position_embeddings", {"llama": 2048, "mistral": 131072}.get(family, 32768))
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    has_bias = family in ("llama", "qwen3") and config.get("attention_bias", bool, False)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=width,
        intermediate_size=config.count("intermediate_size"),
        num_heads=heads,
        num_key_value_heads=shared,
        head_dim=head_dim,
        max_positions=longest,
        eps=config.positive("rms_norm_eps", 1e-6),
        rotary=scaled_rotary(head_dim, base, longest, rope),
        windows=_windows(config, family),
        activation=activation,
        is_tied=config.get("tie_word_embeddings", bool, False),
        has_head_norms=family == "qwen3",
        has_qkv_bias=has_bias or family == "qwen2",
        has_output_bias=has_bias,
        has_mlp_bias=family == "llama" and config.get("mlp_bias", bool, False),
    )
