"""Weights larger than a binding, on devices and in profiles whose bindings are made small."""

import dataclasses

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import bundle as bundles
from cubepy.deploy.destination import planning_device
from cubepy.runtime.profiles import PROFILES
from tests import rigs
from tests.nn.test_packed_weights import assert_close, from_gguf

LIMIT, ROWS, WIDTH = 32 << 10, 301, 64
TOKENS = np.array([0, 99, 100, 200, 300])  # which are at the ends of three parts


@pytest.fixture(params=["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
def small(request, monkeypatch):
    with rigs.open_device(request.param) as device:
        monkeypatch.setattr(device._queue, "limits", dataclasses.replace(device.limits, max_array_bytes=LIMIT))
        yield device
        device.sync()


class Tied(nn.Module):
    def __init__(self, table):
        self.table, self.head = table, nn.Linear.from_pretrained(table.weight)

    def forward(self, tokens):
        return self.head(self.table(tokens))


def test_a_table_loads_runs_and_saves_as_one_matrix(small, rng, tmp_path):
    model = Tied(nn.Embedding(ROWS, WIDTH))
    fast = cb.jit(model)
    assert [x.shape for x in model.parameters()] == [(100, WIDTH), (100, WIDTH), (101, WIDTH)]
    for run in (model, fast, fast):
        model.load_state_dict({"table.weight": (values := rng.standard_normal((ROWS, WIDTH)).astype(np.float32))})
        assert_close(run(cb.tensor(TOKENS)), values[TOKENS] @ values.T)
    model.load_state_dict(model.state_dict())
    model.save(tmp_path / "m.safetensors")
    saved = nn.read_record(tmp_path / "m.safetensors")
    assert saved.keys() == {"table.weight", "head.weight"}
    np.testing.assert_array_equal(saved["head.weight"], values)
    with pytest.raises(cb.CubeError, match=r"table.weight: shape \(302, 64\), but the model has \(301, 64\)"):
        model.load_state_dict({"table.weight": np.zeros((ROWS + 1, WIDTH))})
    with pytest.raises(cb.BoundsError, match="embedding index"):
        model(cb.tensor([ROWS])).numpy()


@pytest.mark.parametrize("small", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)], indirect=True)
def test_its_parts_are_trained(small, rng):
    values = rng.standard_normal((ROWS, WIDTH))
    model = Tied(nn.Embedding.from_pretrained(values, freeze=False))
    grads = model(TOKENS).sum().backward()
    exact = np.tile(values[TOKENS].sum(0), (ROWS, 1))
    exact[TOKENS] += values.sum(0)
    assert_close(np.concatenate([grads[part].numpy() for part in model.parameters()]), exact)


def test_a_product_may_sum_over_the_parts(small, rng):
    layer, x = nn.Linear(WIDTH, ROWS), rng.standard_normal((2, ROWS))
    assert_close(cb.tensor(x) @ layer.weight, x @ layer.weight.numpy())


def test_packed_weights_are_split_too(small, rng):
    weight, values = from_gguf(rng, "Q8_0", (ROWS, 256))
    assert len(list(weight.buffers())) == 4
    assert_close(Tied(nn.Embedding.from_pretrained(weight))(TOKENS), values[TOKENS] @ values.T)
    rounded = Tied(nn.Embedding.from_pretrained(nn.PackedWeight.quantize(values, "int8")))
    assert_close(rounded(TOKENS), values[TOKENS] @ values.T, 0.01)


@pytest.mark.parametrize(("stored", "error"), [("f32", 1e-5), ("f16", 1e-3), ("int4", 0.1), ("Q6_K", 1e-5)])
@pytest.mark.parametrize("is_in_function", [False, True])
def test_export_splits_them_for_its_profile(cpu, rng, tmp_path, monkeypatch, request, stored, error, is_in_function):
    mobile = PROFILES["mobile"]
    limits = dataclasses.replace(mobile.limits, max_array_bytes=LIMIT)
    monkeypatch.setitem(PROFILES, "small", dataclasses.replace(mobile, limits=limits))
    request.addfinalizer(planning_device.cache_clear)
    weight, values = from_gguf(rng, "Q6_K", (ROWS, 256))
    model = Tied(nn.Embedding.from_pretrained(weight if stored == "Q6_K" else values))
    widths = {} if stored in ("f32", "Q6_K") else {"*": stored}
    exported = (lambda tokens: model(tokens)) if is_in_function else model
    report = cb.deploy.export(exported, TOKENS[-1:], tmp_path / "m.cube", profile="small", widths=widths)
    assert max(buffer.size for buffer in bundles.read(tmp_path / "m.cube").buffers) <= LIMIT < report.weights_size
    assert report.weights_size < 1.1 * values.size * {"f32": 32, "f16": 16, "int4": 4.5, "Q6_K": 6.6}[stored] / 8
    assert_close(cb.deploy.load(tmp_path / "m.cube")(TOKENS[-1:]), values[TOKENS[-1:]] @ values.T, error)
