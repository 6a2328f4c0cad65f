"""Finding a model, the formats of its weights, and the errors for files that cannot be used."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import cubepy as cb
from cubepy import llm, nn
from tests.llm import tiny

TOKENS = np.random.default_rng(0).integers(0, 288, (1, 19))


def rewrite_config(folder, **options):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | options))
    return folder


@pytest.mark.parametrize(("weights", "error"), [("f16", 0.002), ("bf16", 0.02), ("int8", 0.03), ("int4", 0.35)])
def test_each_width_is_near_f32(cpu, tmp_path, weights, error):
    folder = tiny.write_folder(tmp_path, tie_word_embeddings=True)
    exact, narrow = (llm.load(folder, weights=each)(TOKENS).numpy() for each in (None, weights))
    assert 0 < np.linalg.norm(narrow - exact) < error * np.linalg.norm(exact)


def test_loading_draws_no_random_numbers(cpu, tmp_path):
    cb.seed(0)
    expected = cb.uniform(3).tolist()
    cb.seed(0)
    llm.load(tiny.write_folder(tmp_path))
    assert cb.uniform(3).tolist() == expected


@pytest.mark.parametrize("source", [".", "m.gguf"])
def test_the_host_holds_one_weight_at_a_time_and_a_tied_one_is_stored_once(vulkan, tmp_path, source):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12, "vocab_size": 1024}
    folder = tiny.write_folder(tmp_path, **sizes, tie_word_embeddings=True)
    size = tiny.write_gguf(tmp_path / "m.gguf", folder).stat().st_size
    llm.load(tmp_path / source)  # which imports what it needs
    before = vulkan.memory_usage().used
    tracemalloc.start()
    try:
        model = llm.load(tmp_path / source)
        assert tracemalloc.get_traced_memory()[1] < size / 5
    finally:
        tracemalloc.stop()
    assert model.device.memory_usage().used - before < 1.02 * size


def test_a_tied_model_may_hold_its_table_twice(cpu, tmp_path):
    twice = tiny.write_folder(tmp_path, lambda each: each.update({"lm_head.weight": each["model.embed_tokens.weight"]}))
    model = llm.load(rewrite_config(twice, tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    expected = llm.load(tiny.write_folder(tmp_path))(TOKENS).tolist()  # with a head that differs, as transformers does
    assert llm.load(rewrite_config(tmp_path, tie_word_embeddings=True))(TOKENS).tolist() == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_type": "gpt2"}, llm.UnsupportedModelError, "architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, llm.UnsupportedModelError, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, llm.UnsupportedModelError, "'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, llm.UnsupportedModelError, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 9}}, llm.UnsupportedModelError, "alpha"),
        ({"hidden_act": "xielu"}, llm.UnsupportedModelError, "'xielu'"),
        ({"quantization_config": {"quant_method": "awq"}}, llm.UnsupportedModelError, "'awq'"),
        ({"num_hidden_layers": 1}, llm.UnsupportedModelError, "no place: model.layers.1"),
        ({"num_hidden_layers": 3}, llm.ModelError, "lacks the weight model.layers.2"),
        ({"intermediate_size": 95}, llm.ModelError, r"shape \(96, 64\), and its settings say \(95, 64\)"),
        ({"hidden_size": None}, llm.ModelError, "no `hidden_size`"),
        ({"vocab_size": "many"}, llm.ModelError, "`vocab_size` cannot be 'many'"),
        ({"num_key_value_heads": 3}, llm.ModelError, "cannot share 3"),
        ({"rope_scaling": {"rope_type": "linear"}}, llm.ModelError, "no `factor`"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(cpu, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        llm.load(rewrite_config(tiny.write_folder(tmp_path), **options))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(cpu, tmp_path, name):
    path = tiny.write_folder(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(llm.ModelError, match=f"{name}.* damaged"):
        llm.load(tmp_path)


def test_an_adapter_is_not_left_out(cpu, tmp_path):
    (tiny.write_folder(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(llm.UnsupportedModelError, match="holds an adapter"):
        llm.load(tmp_path)


def test_what_is_missing_is_named(cpu, tmp_path):
    for source, message in (
        (tmp_path / "none", "no file or folder"),
        ("models/m.gguf", "no file"),
        (tmp_path, "config"),
    ):
        with pytest.raises(llm.ModelNotFoundError, match=message):
            llm.load(source)
    (tiny.write_folder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(llm.ModelError, match=r"no tokenizer\.json"):
        llm.load(tmp_path).generate("hello")
    with pytest.raises(llm.ModelError, match="give the folder"):
        llm.load(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(llm.ModelNotFoundError, match=r"no model\.safetensors"):
        llm.load(tmp_path)


def test_bad_arguments_are_refused(cpu, tmp_path):
    def huge(weights):
        weights["lm_head.weight"][0, 0] = 1e5

    tiny.write_folder(tmp_path, huge, rope_scaling={"rope_type": "dynamic", "factor": 2})
    for options, message in (
        ({"weights": "q4"}, "one of the strings 'f32'"),
        ({"context": 0}, "above 0"),
        ({"context": 129}, "at most 128"),
        ({"weights": "f16"}, 'lm_head.weight does not fit in f16. Pass weights="bf16"'),
    ):
        with pytest.raises(cb.CubeError, match=message):
            llm.load(tmp_path, **options)
    assert llm.load(tmp_path, weights="bf16").context == 128
    with pytest.raises(cb.CubeError, match="a folder or a GGUF file, not a LanguageModel"):
        llm.load(llm.load(tmp_path))


def test_an_array_of_bf16_keeps_its_values(cpu, rng):
    values = (rng.standard_normal((6, 64)) * 1e20).astype(ml_dtypes.bfloat16)[::2].T
    for found in (cb.tensor(values), nn.Linear.from_pretrained(values).weight):
        assert found.dtype is cb.bf16 and found.tolist() == cb.tensor(values, cb.f32).tolist() == values.tolist()
