"""`transformers` architectures, small and with random weights, each with an example of its inputs."""

import warnings

import numpy as np
import torch
from torch.utils import _pytree as pytree

import cubepy as cb

# Each architecture takes those of these that its config has.
SMALL = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size", "word_embed_proj_dim"), 32
    ),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim", "patch_size", "sliding_window"), 8),
    "num_key_value_heads": 2,
    "vocab_size": 99,
    "image_size": 32,
    "moe_intermediate_size": 16,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}


def text(config):
    ids = torch.randint(3, 99, (2, 11))
    mask = torch.ones_like(ids)
    mask[1, 8:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def translation(config):
    return text(config) | {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def image(config):
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def waveform(config):
    return {"input_values": torch.randn(2, 400)}


def spectrogram(config):
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(3, 99, (2, 5))}


def caption(config):
    return text(config) | image(config)


_CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_feat_extract_layers": 2}
_WAVES = _CONVOLUTIONS | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_TOWER = {
    name: SMALL[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
}
_TOWERS = {
    "text_config": _TOWER | {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 5},
    "vision_config": _TOWER | {"image_size": 32, "patch_size": 8},
}
_EXPERTS = {"num_experts_per_tok": 2}

# By the model's class: its inputs, and what its config needs besides.
ARCHITECTURES = {
    "AlbertForMaskedLM": (text, {}),
    "BartModel": (translation, {}),
    "BeitModel": (image, {"use_relative_position_bias": True}),
    "BertForMaskedLM": (text, {}),
    "BloomForCausalLM": (text, {}),
    "CLIPModel": (caption, _TOWERS),
    "ConvBertModel": (text, {}),
    "ConvNextModel": (image, _STAGES | {"num_stages": 2, "patch_size": 4}),
    "DebertaV2Model": (text, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    "DeiTModel": (image, {}),
    "Dinov2Model": (image, {"image_size": 48}),
    "DistilBertModel": (text, {}),
    "ElectraModel": (text, {}),
    "FalconForCausalLM": (text, {"head_dim": None}),
    "Gemma2ForCausalLM": (text, {}),
    "Gemma3ForCausalLM": (text, {}),
    "GPT2LMHeadModel": (text, {}),
    "GPTJForCausalLM": (text, {}),
    "GPTNeoXForCausalLM": (text, {}),
    "HubertModel": (waveform, _WAVES),
    "LlamaForCausalLM": (text, {}),
    "MarianMTModel": (translation, {"decoder_vocab_size": 99}),
    "MistralForCausalLM": (text, {}),
    "MixtralForCausalLM": (text, _EXPERTS | {"num_local_experts": 4}),
    "MobileNetV2Model": (image, {"depth_multiplier": 0.25}),
    "ModernBertModel": (text, {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8, "sliding_window": None}),
    "MPNetModel": (text, {}),
    "OPTForCausalLM": (text, {}),
    "Phi3ForCausalLM": (text, {}),
    "Qwen2ForCausalLM": (text, {}),
    "Qwen3ForCausalLM": (text, {}),
    "RegNetModel": (image, _STAGES | {"groups_width": 4}),
    "ResNetModel": (image, _STAGES),
    "RobertaModel": (text, {}),
    "SegformerForSemanticSegmentation": (
        image,
        {"depths": [1] * 4, "num_attention_heads": None, "sr_ratios": [2, 2, 1, 1]},
    ),
    "SiglipModel": (caption, _TOWERS),
    "SwinModel": (
        image,
        {
            "embed_dim": 8,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 4,
            "patch_size": 2,
            "num_attention_heads": None,
            "num_hidden_layers": None,
            "num_layers": None,
            "hidden_size": None,
        },
    ),
    "T5ForConditionalGeneration": (translation, {}),
    "ViTForImageClassification": (image, {}),
    "Wav2Vec2ForCTC": (waveform, _WAVES),
    "XLNetModel": (text, {"d_inner": 48, "d_head": 8}),
    "MambaModel": (text, {"state_size": 4, "intermediate_size": None}),
    "GPTNeoModel": (text, {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
    "EfficientNetModel": (image, {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}),
    "WavLMModel": (waveform, _WAVES),
    "YolosModel": (image, {"image_size": [48, 48], "num_detection_tokens": 3}),
    "Llama4ForCausalLM": (text, {"num_local_experts": 2, "intermediate_size_mlp": 48}),
    "FunnelModel": (text, {"block_sizes": [1, 1], "d_head": 8, "d_inner": 48, "num_hidden_layers": None}),
    "WhisperModel": (spectrogram, {"num_mel_bins": 8, "max_source_positions": 10}),
}


def build(name, inputs=None, settings=None):
    """A setting of None leaves the config's own."""
    import transformers

    inputs, settings = ARCHITECTURES[name] if inputs is None else (inputs, settings)
    kind = getattr(transformers, name)
    defaults = kind.config_class()
    small = {defaults.attribute_map.get(key, key): value for key, value in SMALL.items() if hasattr(defaults, key)}
    config = kind.config_class(**{key: value for key, value in (small | settings).items() if value is not None})
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():  # or zeros and ones would hide a missing bias or scale
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.05)
    return model, inputs(config)


def floats(result):
    """Those of a result's own fields that are tensors of floats."""
    leaves = pytree.tree_leaves([result[key] for key in result])
    return [x for x in leaves if hasattr(x, "shape") and getattr(x, "requires_grad", False)]


def assert_matches(model, inputs):
    """In its outputs and in the gradient of each weight."""
    with warnings.catch_warnings(action="ignore"):
        expected = model(**inputs)
    net = cb.deploy.load_torch(model, inputs)
    found = net(**inputs)
    assert type(found) is type(expected) and list(found) == list(expected)
    assert sorted(net.state_dict()) == sorted(model.state_dict())
    their_loss = our_loss = 0
    for ours, theirs in zip(floats(found), floats(expected), strict=True):
        wanted, weights = theirs.detach().numpy(), torch.randn_like(theirs)
        np.testing.assert_allclose(ours.numpy(), wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())
        their_loss, our_loss = their_loss + (theirs * weights).sum(), our_loss + (ours * cb.tensor(weights)).sum()
    their_loss.backward()
    gradients, weights = our_loss.backward(), dict(net.named_parameters())
    assert len(weights) == len(list(model.parameters()))
    largest = max(weight.grad.abs().max().item() for weight in model.parameters() if weight.grad is not None)
    for name, ours in weights.items():
        theirs = model.get_parameter(name).grad
        assert (ours in gradients) == (theirs is not None), name
        if theirs is not None:
            tolerance = 1e-3 * theirs.abs().max().item() + 1e-6 * largest  # some are 0 but for rounding
            np.testing.assert_allclose(gradients[ours].numpy(), theirs.numpy(), rtol=0, atol=tolerance, err_msg=name)
