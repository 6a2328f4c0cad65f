"""Smaller weights, in bundles and in live models."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import bundle as bundles
from cubepy.quantize.report import deviation

# Bits for each element, and the relative error of a normal matrix, from the step between its codes.
WIDTHS = {"f16": (16, 3e-4), "int8": (8, 8e-3), "int4": (4.5, 9e-2)}


class Mixed(nn.Module):
    """Each way to read a weight, one of them by two owners."""

    def __init__(self, rng):
        self.table, self.conv = nn.Embedding(300, 40), nn.Conv1d(40, 72, 3, bias=False)
        self.columns, self.head = nn.Parameter(rng.standard_normal((72, 40)) / 8), nn.Linear(40, 300, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.conv(self.table(tokens).mT).mT @ self.columns)


def mixed_in_numpy(model, tokens):
    table, filters, columns = (
        x.numpy().astype(np.float64) for x in (model.head.weight, model.conv.weight, model.columns)
    )
    windows = np.lib.stride_tricks.sliding_window_view(table[tokens], 3, 1)
    return np.einsum("ntck,ock->nto", windows, filters) @ columns @ table.T


TOKENS = np.array([[0, 299, 7, 7, 150]])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_matrix_shrinks_and_stays_close(cpu, rng, width):
    (bits, error), layer, x = WIDTHS[width], nn.Linear(512, 64, bias=False), np.eye(512, dtype=np.float32)
    values = rng.standard_normal((64, 512)).astype(np.float32)
    layer.load_state_dict({"weight": values})
    small, report = cb.deploy.quantize(layer, x, width)
    found = deviation(small.weight.numpy(), values)
    assert error / 2 < found.relative < error
    assert report.errors["output"].relative == pytest.approx(found.relative, rel=1e-3)
    assert (report.widths, report.original_size) == ({"weight": width}, values.nbytes)
    assert report.weights_size == pytest.approx(values.size * bits / 8, rel=0.01)
    assert isinstance(small, nn.Linear) and np.array_equal(layer.weight.numpy(), values)


@pytest.mark.parametrize("width", WIDTHS)
def test_live_and_exported_weights_stay_packed_and_agree(vulkan, rng, tmp_path, width):
    model = Mixed(rng)
    small, live = cb.deploy.quantize(model, TOKENS, "f32", widths={"*": width})
    expected, fast = mixed_in_numpy(small, TOKENS), cb.jit(small)
    assert deviation(expected, mixed_in_numpy(model, TOKENS)).relative < 3 * WIDTHS[width][1]
    np.testing.assert_allclose(fast(TOKENS).numpy(), expected, atol=1e-4)

    report = cb.deploy.export(model, TOKENS, tmp_path / "m.cube", widths={"*": width})
    np.testing.assert_allclose(cb.deploy.load(tmp_path / "m.cube")(TOKENS), expected, atol=1e-4)
    assert report.widths == live.widths == dict.fromkeys(("table.weight", "conv.weight", "columns"), width)
    assert report.errors["output"] == pytest.approx(live.errors["output"], rel=0.05)
    assert report.weights_size == pytest.approx(live.weights_size, rel=0.01)
    assert report.peak_memory - report.weights_size < 4 * model.columns.size
    assert fast.plan.memory < 4 * model.conv.weight.size  # of which it keeps a rearranged copy, if that is f16


def test_a_quantized_model_is_saved_converted_and_trained_around(cpu, rng, tmp_path):
    small, report = cb.deploy.quantize(Mixed(rng), TOKENS, "int4")
    small.save(tmp_path / "small.safetensors")
    again, _ = cb.deploy.quantize(Mixed(rng), TOKENS, widths=report.widths)
    expected = small(TOKENS).numpy()
    np.testing.assert_array_equal(again.load(tmp_path / "small.safetensors")(TOKENS).numpy(), expected)
    assert again.to(cb.f16)(TOKENS).dtype is cb.f16
    np.testing.assert_allclose(again(TOKENS).numpy(), expected, atol=0.05)

    x = cb.tensor(np.ones((1, 40)), requires_grad=True)
    np.testing.assert_allclose(
        small.head(x).sum().backward()[x].numpy()[0], small.head.weight.numpy().sum(0), atol=1e-4
    )


def test_the_layout_of_saved_codes_never_changes(cpu):
    small, _ = cb.deploy.quantize(nn.Conv1d(16, 11, 3, bias=False), np.ones((16, 3)), widths={"*": "int4"})
    codes = np.zeros((11, 6), np.uint32)
    codes[0, 0], codes[10, 5] = 0xF0, 0x70000000
    small.load_state_dict({"weight.codes": codes, "weight.scales": np.tile([2.0, 0.5], (11, 1))})
    weight = small.weight.numpy()
    assert (weight[0, 1, 0], weight[10, 15, 2], np.count_nonzero(weight)) == (-2, 3.5, 2)


def test_the_sensitive_layer_stays_wider_within_the_budget(cpu, rng):
    layers = nn.ModuleList([nn.Linear(64, 64) for _ in range(4)])

    class Sum(nn.Module):
        def forward(self, x):
            return sum(scale * layer(x) for scale, layer in zip((1, 1, 30, 1), self.layers, strict=True))

    (model := Sum()).layers, x = layers, rng.standard_normal((8, 64))
    chosen, pinned = (cb.deploy.quantize(model, x, "int4", widths=each)[1] for each in ({}, {"layers.2.*": "int4"}))
    assert list(chosen.widths.values()) == ["int4", "int4", "int8", "int4"]
    assert pinned.widths["layers.2.weight"] == "int4"
    assert chosen.errors["output"].relative < pinned.errors["output"].relative / 5


def test_rounding_errors_cancel_across_a_filter(cpu, rng):
    conv, smooth = nn.Conv2d(32, 32, 3, bias=False), rng.standard_normal((16, 32, 1, 1)) * np.ones((3, 3))
    small, report = cb.deploy.quantize(conv, smooth, "int4")
    assert report.errors["output"].relative < 0.6 * deviation(small.weight.numpy(), conv.weight.numpy()).relative


@pytest.mark.parametrize(
    ("scale", "asked", "given"),
    [(1e6, "f16", "f32"), (1e-6, "f16", "f32"), (1e-20, "int4", "int4"), (1e20, "int8", "int8"), (0, "int4", "int4")],
)
def test_weights_of_any_magnitude(cpu, rng, scale, asked, given):
    layer, values = nn.Linear(33, 20, bias=False), rng.standard_normal((20, 33)) * scale
    layer.load_state_dict({"weight": values})
    small, report = cb.deploy.quantize(layer, np.ones((1, 33)), asked)
    assert report.widths == {"weight": given}
    assert deviation(small.weight.numpy(), values).relative < 0.1


def test_what_is_not_a_weight_or_not_finite_is_left_alone(cpu, rng):
    class Odd(nn.Module):
        def __init__(self):
            self.register_buffer("basis", cb.tensor(rng.standard_normal((32, 32))))
            self.listed, self.masked = (
                [nn.Parameter(self.basis + 1)],
                nn.Parameter(np.tril(np.full((32, 32), -np.inf), -1)),
            )
            self.added, self.depthwise = nn.Parameter(self.basis * 2), nn.Conv1d(32, 32, 17, groups=32)

        def forward(self, x):
            return self.depthwise(cb.softmax(x @ self.basis @ self.listed[0] + self.masked) + self.added)

    _, report = cb.deploy.quantize(Odd(), np.eye(32) / 32, "int4")
    assert report.widths == {"masked": "f32", "added": "f16", "depthwise.weight": "f16"}


def test_a_function_has_weights_too_and_work_on_them_is_done_at_export(cpu, rng, tmp_path):
    matrix, norm, x = cb.tensor(rng.standard_normal((64, 48))), nn.BatchNorm1d(48), rng.standard_normal((9, 64))
    norm.running_var[...] = 4
    report = cb.deploy.export(lambda x: norm(x @ matrix), x, tmp_path / "m.cube", weights="int8")
    assert report.widths == {"#0": "int8"}
    assert all("matmul" in kernel.name for kernel in bundles.read(tmp_path / "m.cube").kernels)
    assert deviation(cb.deploy.load(tmp_path / "m.cube")(x), x @ matrix.numpy() / 2).relative < 0.01


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (abs, {}, "takes a module"),
        (None, {"weights": 8}, "can be 'f32', 'f16', 'int8', 'int4', not 8"),
        (None, {"widths": ["weight"]}, "maps names"),
        (None, {"widths": {"weight": "i8"}}, "not 'i8'"),
        (None, {"widths": {"fc": "f16"}}, "'fc' matches none of the weights that can be smaller: weight"),
    ],
)
def test_mistakes(cpu, model, options, message):
    with pytest.raises(cb.CubeError, match=message):
        cb.deploy.quantize(model or nn.Linear(32, 32), np.ones((1, 32)), **options)
