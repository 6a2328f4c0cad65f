"""Small random models of each family give the logits that `transformers` does."""

import ml_dtypes
import numpy as np
import pytest

import cubepy as cb
from cubepy import llm
from cubepy.llm.step import DecoderStep
from tests.llm import tiny

ODD = {"vocab_size": 291, "hidden_size": 35, "intermediate_size": 51, "num_attention_heads": 6, "head_dim": 10}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 40}
MODELS = {
    "llama": {},
    "llama-odd": ODD | {"hidden_size": 42, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 4, "hidden_act": "gelu", "rope_theta": 50.0},
    "llama-ignores-windows": WINDOW | {"hidden_act": "gelu_pytorch_tanh"},
    "llama3": {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.5}, "hidden_act": "relu"},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    "yarn": {"rope_scaling": YARN},
    "yarn-tuned": {
        "rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.5}
    },
    "yarn-mscale": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "rope_theta": 300.0}},
    "mistral": ODD | {"model_type": "mistral", "sliding_window": 7, "num_key_value_heads": 1},
    "mistral-no-window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": ODD | WINDOW | {"model_type": "qwen2", "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen2-window-off": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0},
    "qwen3": WINDOW | {"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"], "head_dim": 24},
    "qwen3-odd": ODD | {"model_type": "qwen3", "attention_bias": True, "num_key_value_heads": 3, "rope_scaling": YARN},
}
TOKENS = np.random.default_rng(0).integers(0, 288, (2, 19))


def their_model(torch, folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def their_logits(torch, folder):
    return their_model(torch, folder)(torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_transformers(cpu, torch, tmp_path, name):
    folder = tiny.write_folder(tmp_path, **MODELS[name])
    np.testing.assert_allclose(llm.load(folder)(TOKENS).numpy(), their_logits(torch, folder), atol=3e-5)


def cached_logits(model, cache=None):
    cache = cache or model.make_cache(2, 24)
    return cb.concat([model(part, cache) for part in np.split(TOKENS, [9, 18], axis=1)], axis=1).numpy()


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3"])
def test_a_cache_keeps_to_the_windows(cpu, torch, tmp_path, name):
    folder = tiny.write_folder(tmp_path, **MODELS[name])
    np.testing.assert_allclose(cached_logits(llm.load(folder)), their_logits(torch, folder), atol=3e-5)


@pytest.mark.exhaustive
def test_a_gpu_agrees_through_a_cache(vulkan, torch, tmp_path):
    folder = tiny.write_folder(tmp_path, **MODELS["qwen3"])
    np.testing.assert_allclose(cached_logits(llm.load(folder)), their_logits(torch, folder), atol=3e-5)


def test_what_transformers_saves_loads_with_its_names(cpu, torch, tmp_path):
    theirs = their_model(torch, tiny.write_folder(tmp_path / "first", **MODELS["qwen2"])).bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model = llm.load(tmp_path)
    assert model.state_dict().keys() == theirs.state_dict().keys()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    np.testing.assert_allclose(model(TOKENS).numpy(), their_logits(torch, tmp_path), atol=3e-5)


def scaling(**factors):
    """Weights are scaled by these, and then rounded to f16."""

    def edit(weights):
        for name, weight in weights.items():
            weights[name] = (weight * factors.get(name.split(".")[-2], 1)).astype(np.float16)

    return edit


OVERFLOWS = {
    "nothing": (scaling(), cb.f16),
    "gated product and residual": (scaling(gate_proj=500, up_proj=500), cb.f16),
    "values": (scaling(v_proj=5e4, o_proj=1e-3), cb.f32),
    "keys": (scaling(k_proj=5e4, q_proj=1e-4), cb.f32),
    "norms": (scaling(post_attention_layernorm=3e4), cb.f32),
}


@pytest.fixture(params=["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)])
def with_halves(request, monkeypatch):
    """`cpu` then takes the path of a GPU."""
    monkeypatch.setattr("cubepy.llm.weights.WIDENING", ())
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("where", OVERFLOWS)
def test_f16_weights_are_right_when_activations_overflow_f16(with_halves, torch, tmp_path, where):
    edit, cache_dtype = OVERFLOWS[where]
    folder = tiny.write_folder(tmp_path, edit)
    model = llm.load(folder)
    cache = DecoderStep(model, 2, 24).caches
    assert model.lm_head.weight.dtype is cb.f16 and cache[0].keys.dtype is cache_dtype
    np.testing.assert_allclose(cached_logits(model, cache), their_logits(torch, folder), atol=0.03)


def test_packed_weights_have_a_bound_too(with_halves, tmp_path):
    assert DecoderStep(llm.load(tiny.write_folder(tmp_path), weights="int4"), 1, 8).caches[0].keys.dtype is cb.f16


@pytest.mark.parametrize("where", ["values", "keys", "norms"])
def test_a_plan_and_a_cache_stay_right_when_the_weights_grow(with_halves, torch, tmp_path, where):
    model, later = llm.load(tiny.write_folder(tmp_path / "first", scaling())), tmp_path / "later"
    grown, cache = llm.load(tiny.write_folder(later, OVERFLOWS[where][0])), model.make_cache(2, 24)
    (planned := cb.jit(model))(TOKENS)
    for weight, new in zip(model.parameters(), grown.parameters(), strict=True):
        weight[...] = new
    expected = their_logits(torch, later)
    np.testing.assert_allclose(planned(TOKENS).numpy(), expected, atol=0.03)
    np.testing.assert_allclose(cached_logits(model, cache), expected, atol=0.03)


def test_bf16_weights_stay_so(with_halves, torch, tmp_path):
    folder = tiny.write_folder(
        tmp_path, lambda each: each.update({k: each[k].astype(ml_dtypes.bfloat16) for k in each})
    )
    model = llm.load(folder)
    assert model.lm_head.weight.dtype is cb.bf16
    np.testing.assert_allclose(model(TOKENS).numpy(), their_logits(torch, folder), atol=0.1)
