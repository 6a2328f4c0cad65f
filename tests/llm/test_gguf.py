"""GGUF files, written by the `gguf` package, against the folders that they were made from."""

import json

import gguf
import numpy as np
import pytest

import cubepy as cb
from cubepy import llm
from cubepy.llm.tokenizer import TextStream
from tests.llm import tiny

TOKENS = np.random.default_rng(0).integers(0, 288, (1, 19))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def assert_same_logits(path, folder):
    np.testing.assert_allclose(llm.load(path)(TOKENS).numpy(), llm.load(folder)(TOKENS).numpy(), atol=3e-5)


def add_yarn(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4.0)
    writer.add_rope_scaling_orig_ctx_len(32)


@pytest.mark.parametrize(
    ("options", "edit"),
    [
        ({"attention_bias": True, "mlp_bias": True, "head_dim": 10}, None),
        ({"model_type": "qwen2", "tie_word_embeddings": True, "rope_scaling": YARN}, add_yarn),
        ({"model_type": "qwen3", "head_dim": 24, "rope_theta": 70.0}, None),
        ({"model_type": "mistral", "sliding_window": 4}, lambda writer: writer.add_sliding_window(4)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, lambda writer: writer.add_rope_scaling_factor(2)),
        (
            {"rope_scaling": {"type": "linear", "factor": 3}},
            lambda writer: writer.add_tensor("rope_freqs.weight", np.full(8, 3, np.float32)),
        ),
    ],
)
def test_a_file_is_the_model_of_its_folder(cpu, tmp_path, options, edit):
    assert_same_logits(
        tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path, **options), edit=edit), tmp_path
    )


@pytest.mark.parametrize(
    ("kind", "weights"), [("F16", None), ("BF16", None), ("Q4_0", None), ("Q5_1", None), ("Q8_0", "f32")]
)
def test_narrow_weights_mean_what_the_gguf_package_says(cpu, tmp_path, kind, weights):
    def rounded(weights):
        form = gguf.GGMLQuantizationType[kind]
        weights |= {name: gguf.dequantize(gguf.quantize(w, form), form) for name, w in weights.items() if w.ndim == 2}

    path = tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path), kind)
    expected = llm.load(tiny.write_folder(tmp_path / "rounded", rounded))(TOKENS).numpy()
    np.testing.assert_allclose(llm.load(path, weights=weights)(TOKENS).numpy(), expected, atol=3e-5)


def test_a_file_chats_as_its_folder_does(cpu, tmp_path):
    path, messages = (
        tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path)),
        [{"role": "user", "content": "é"}],
    )
    ours, expected = (
        "".join(llm.load(each).generate(messages, max_tokens=9, seed=0, stop=())) for each in (path, tmp_path)
    )
    assert ours == expected != ""
    assert llm.load(path).tokenizer.stop == (2, 0)


def test_a_split_file_is_named_by_its_first_part(cpu, tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path), split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert_same_logits(first, tmp_path)
    with pytest.raises(llm.ModelError, match="Name the first"):
        llm.load(second)
    second.unlink()
    with pytest.raises(llm.ModelNotFoundError, match=second.name):
        llm.load(first)


def as_sentence_piece(writer):
    words = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -1, "ab": -2, "▁a": -3, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.ggml")]:
        del writer.kv_data[0][key]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * 259 + list(map(float, words.values())))
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes(cpu, tmp_path):
    tokenizer = llm.load(
        tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path), edit=as_sentence_piece)
    ).tokenizer
    names = {number: name for name, number in json.loads(tokenizer.definition)["model"]["vocab"].items()}
    tokens = tokenizer.encode("abc é世 ab</s>")
    expected = "<s> ▁a bc ▁ <0xC3> <0xA9> <0xE4> <0xB8> <0x96> ▁ab </s>"
    assert " ".join(names[token] for token in tokens) == expected
    stream = TextStream(tokenizer, tokens[:3])
    assert [piece for piece in map(stream.add, tokens[3:]) if piece] == [" ", "é", "世", " ab"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "gemma3"), "architecture 'gemma3'"),
        (lambda writer: writer.add_expert_count(8), "mixture of experts"),
        (lambda writer: writer.add_rope_dimension_count(8), "rope.dimension_count"),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "longrope"),
        (lambda writer: writer.add_rope_scaling_attn_factors(2.0), "attn_factor"),
        (lambda writer: writer.add_tokenizer_pre("falcon"), "pre-tokenizer 'falcon'"),
        (lambda writer: writer.add_tokenizer_model("t5"), "tokenizer 't5'"),
        (lambda writer: writer.add_tensor("blk.0.ssm_a", np.ones(4, np.float32)), "ssm_a"),
    ],
)
def test_what_is_not_supported_is_named(cpu, tmp_path, edit, message):
    with pytest.raises(llm.UnsupportedModelError, match=message):
        llm.load(tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path), edit=edit))


@pytest.mark.slow
def test_another_weight_format_is_named_and_can_be_converted(cpu, tmp_path):
    folder = tiny.write_folder(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    path = tiny.write_gguf(tmp_path / "m.gguf", folder, "TQ2_0")
    with pytest.raises(llm.UnsupportedModelError, match=r'TQ2_0.*weights="int8"'):
        llm.load(path)
    converted, exact = (llm.load(path, weights=each)(TOKENS).numpy() for each in ("int8", "f32"))
    np.testing.assert_allclose(converted, exact, atol=0.1)


@pytest.mark.slow
def test_a_damaged_file_loads_or_gets_a_named_error(cpu, tmp_path, rng):
    path = tiny.write_gguf(tmp_path / "m.gguf", tiny.write_folder(tmp_path, num_hidden_layers=1), "F16")
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for length in (0, 3, 10, 100, header - 50, header + 50, len(whole) - 1):
        (cut := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(llm.ModelError, match=r"truncated|not a GGUF.*load_bundle"):
            llm.load(cut)
    refused = 0
    for number, place in enumerate([*rng.integers(0, 700, 150), *rng.integers(700, header, 50)]):
        (altered := tmp_path / f"altered{number}.gguf").write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            llm.load(altered)
        except cb.CubeError:
            refused += 1
    assert refused > 100
