"""Packed weights in layers: GGUF's formats against the `gguf` package, ours, and a user's own."""

import copy
import math
from dataclasses import replace

import gguf
import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.kernels.matmul.weight_formats import AffineFormat
from tests import rigs
from tests.kernels.forcing import fragment_tilings, multiplying_by, patched
from tests.kernels.test_other_gpus import H100, posing

FORMATS = nn.PackedWeight.GGUF_FORMATS


def from_gguf(rng, name, shape, **options):
    """A weight of random bytes, and its values in float64. Some of its halves are subnormal."""
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // block, size), np.uint8)
    count = 2 if name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else 1
    halves = rng.standard_normal((len(blocks), count)) * (1e-4 if block > 32 else 1e-2)
    blocks[:, np.s_[-2:] if name == "Q6_K" else np.s_[: 2 * count]] = halves.astype(np.float16).view(np.uint8)
    data = blocks.reshape(shape[0], -1)
    return nn.PackedWeight.from_gguf(data, name, shape, **options), gguf.dequantize(data, kind).astype(np.float64)


def assert_close(found, exact, tolerance=2e-6):
    assert found.shape == exact.shape
    assert np.abs(np.asarray(found) - exact).max() <= tolerance * np.abs(exact).max()


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats_unpack_as_the_gguf_package_does(cpu, rng, name):
    weight, values = from_gguf(rng, name, (700, 768))
    np.testing.assert_array_equal(weight().numpy(), values)
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert weight.words.size * 4 <= 1.04 * values.size * size / block


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_tied_table_is_looked_up_and_multiplied_packed(vulkan, rng, name):
    weight, values = from_gguf(rng, name, (37, 512 if name.endswith("K") else 352))
    table, tokens = nn.Embedding.from_pretrained(weight), np.array([36])
    head = nn.Linear.from_pretrained(table.weight)
    model = cb.jit(nn.Sequential(table, head))
    assert_close(model(tokens), values[tokens] @ values.T)
    assert model.plan.memory < values.size
    assert next(head.buffers()) is next(table.buffers())


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("Q4_0", 1, cb.f16),
        ("Q6_K", 3, cb.f32),
        pytest.param("Q6_K", 1, cb.f32, marks=pytest.mark.slow),
        pytest.param("Q5_K", 1, cb.f32, marks=pytest.mark.exhaustive),
        pytest.param("Q4_K", 7, cb.f16, marks=pytest.mark.exhaustive),
        pytest.param("Q5_0", 20, cb.f16, marks=pytest.mark.exhaustive),
        pytest.param("Q5_1", 1, cb.bf16, marks=pytest.mark.exhaustive),
    ],
)
def test_products_of_few_and_many_rows(library_device, rng, name, rows, dtype):
    weight, values = from_gguf(rng, name, (21, 768), dtype=dtype)
    x, bias = cb.tensor(rng.standard_normal((rows, 768)), dtype), rng.integers(-8, 8, 21) / 8
    found = nn.Linear.from_pretrained(weight, bias)(x)
    assert found.dtype is dtype
    assert_close(found, x.numpy() @ values.T + bias, {cb.f32: 2e-6, cb.f16: 2e-3, cb.bf16: 1e-2}[dtype])


@pytest.fixture(params=["cpu-audit", "vulkan"])
def with_integer_dots(request):
    """Lavapipe has the instruction, and says that it is slow."""
    with rigs.open_device(request.param) as device:
        limits = replace(device.limits, has_integer_dots=True)
        with patched(device._queue, "limits", limits):
            yield


@cb.func
def _shifted(code, scale, shift):
    return code * scale - 3 * shift


def affine_weight(rng, name, shape):
    if name in FORMATS:
        return from_gguf(rng, name, shape, dtype=cb.f16)
    bits, is_signed, zero = name
    codes = rng.integers(0, 1 << bits, shape) - (is_signed << bits - 1)
    scales, shifts = rng.standard_normal((shape[0], shape[1] // 64)) / 99, rng.standard_normal((shape[0], 1)) / 9
    fields = nn.WeightField(bits, 1, is_signed, zero), nn.WeightField(cb.f32, 64), nn.WeightField(cb.f32, 0)
    weight = nn.PackedWeight(AffineFormat("own", fields, _shifted), [codes, scales, shifts], shape, dtype=cb.f16)
    return weight, (codes - zero) * scales.repeat(64, 1) - 3 * shifts


@pytest.mark.parametrize("name", [*FORMATS, (4, True, -2), (8, False, 100)], ids=str)
def test_one_row_of_halves_is_multiplied_as_integers(with_integer_dots, rng, name):
    """Its blocks differ in size, and each result is as near as 16 bits for each block allow."""
    (weight, values), sizes = affine_weight(rng, name, (21, 2304)), 10.0 ** rng.integers(-30, 30, (4, 1))
    product = cb.jit(lambda x: x @ weight().T.astype(cb.f32))
    for row in (rng.standard_normal((4, 2304)) * sizes * (rng.random(72) ** 9).repeat(32)).astype(np.float32):
        row[64:96] = 0
        steps = abs(row).reshape(-1, 32).max(axis=1).repeat(32) / 32000
        assert (
            abs(product(row[None]).numpy()[0] - values @ row) < 2 * np.sqrt(values**2 @ steps.astype(float) ** 2)
        ).all()
    with cb.profile() as profile:
        assert (product(np.zeros((1, 2304), np.float32)).numpy() == 0).all()
    assert "integer GEMV" in str(profile)
    for spoiler in (np.nan, np.inf):
        assert not np.isfinite(product(np.where(np.arange(2304) == 77, spoiler, 1)[None]).numpy()).any()


def test_a_gated_layer_after_a_norm_is_one_kernel_of_integers(with_integer_dots, rng):
    (gate, gates), (up, ups) = (from_gguf(rng, "Q4_K", (37, 512), dtype=cb.f16) for _ in range(2))
    x = rng.standard_normal((1, 512))

    @cb.jit
    def layer(x):
        row = nn.functional.rms_norm(x, (512,), eps=0).astype(cb.f16)
        return abs(cb.matmul(row, gate().T, dtype=cb.f32)) * cb.matmul(row, up().T, dtype=cb.f32)

    row = x / np.sqrt((x * x).mean())
    assert_close(layer(x), abs(row @ gates.T) * (row @ ups.T), 1e-3)
    assert len(layer.plan.kernels) == 1


@pytest.mark.parametrize("depth", [160, pytest.param(2560, marks=pytest.mark.slow)])
def test_a_norm_is_computed_by_the_packed_product_after_it(vulkan, rng, depth):
    (weight, values), x = from_gguf(rng, "Q8_0", (50, depth)), rng.standard_normal((1, depth))
    model = cb.jit(nn.Sequential(nn.RMSNorm(depth, eps=0), nn.Linear.from_pretrained(weight)))
    assert_close(model(x), x / np.sqrt((x * x).mean()) @ values.T)
    assert len(model.plan.dispatches) == 1


@pytest.mark.slow
def test_one_plan_takes_any_number_of_rows(vulkan, rng):
    weight, values = from_gguf(rng, "Q4_1", (24, 64))
    layer = cb.jit(nn.Linear.from_pretrained(weight), dynamic_shapes={"input": {0: cb.Dim("rows", max=8)}})
    for rows in (3, 1, 8):
        x = rng.standard_normal((rows, 64))
        assert_close(layer(x), x @ values.T)


@pytest.mark.parametrize("rows", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_gradients_pass_through_and_store_no_unpacked_copy(vulkan, rng, rows):
    weight, values = from_gguf(rng, "Q4_K", (128, 1024))
    layer, x = nn.Linear.from_pretrained(weight), rng.standard_normal((rows, 1024))
    gradient = cb.jit(cb.grad(lambda x: (layer(x) ** 2).sum()))
    assert_close(gradient(x), 2 * x @ values.T @ values, 1e-5)
    assert gradient.plan.memory < 4 * values.size and "unpack" not in str(gradient.plan)


def test_cpu_unpacks_once_until_the_weight_changes(cpu, rng):
    (first, values), (second, others) = (from_gguf(rng, "Q4_0", (64, 256)) for _ in range(2))
    layer, x = nn.Linear.from_pretrained(first), rng.standard_normal((1, 256))
    for run in (layer, cb.jit(layer)):
        for weight, exact in ((copy.deepcopy(first), values), (second, others), (copy.deepcopy(first), values)):
            first.load_state_dict(weight.state_dict())
            counts = []
            for _ in range(2):
                with cb.profile() as profile:
                    assert_close(run(cb.tensor(x)), x @ exact.T)
                counts.append(str(profile).count("unpack"))
            assert counts[1] == 0 and (counts[0] > 0 or weight is not second)


def test_records_and_bundles_keep_the_weights_packed(cpu, rng, tmp_path):
    (weight, values), x = from_gguf(rng, "Q5_K", (40, 256)), rng.standard_normal((2, 256))
    nn.Linear.from_pretrained(weight).save(tmp_path / "m.safetensors")
    layer = nn.Linear.from_pretrained(from_gguf(rng, "Q5_K", (40, 256))[0]).load(tmp_path / "m.safetensors")
    report = cb.deploy.export(layer, x, tmp_path / "m.cube", profile="mobile")
    assert_close(cb.deploy.load(tmp_path / "m.cube")(x), x @ values.T)
    assert report.weights_size < values.size
    assert nn.Linear.from_pretrained(layer.weight, dtype=cb.f16).weight.dtype is cb.f16 is not layer.weight.dtype
    assert_close(layer.to(cb.bf16).to(cb.f32).weight, values, 0)


@cb.func
def _cubed(code, scale, shift):
    return code * code * code * scale + shift


CUBIC = nn.WeightFormat(
    "cubic", (nn.WeightField(2, is_signed=True), nn.WeightField(cb.bf16, 4), nn.WeightField(cb.f32, 0)), _cubed
)


def test_a_gradient_through_a_users_format_unpacks_nothing(vulkan):
    weight = nn.PackedWeight(CUBIC, [np.ones((8, 64), int), np.ones((8, 16)), np.ones((8, 1))], (8, 64))
    layer, x = nn.Linear.from_pretrained(weight), cb.tensor(np.ones((2, 64)), requires_grad=True)
    with cb.profile() as profile:
        assert (layer(x).sum().backward()[x].numpy() == 16).all()
    assert "unpack_rows" not in str(profile)


@cb.func
def _looked_up(code, scale):
    return (-1.0, -0.3, 0.3, 1.0)[int(code)] * (scale if scale > 0 else math.exp(scale))


def test_a_formats_helper_is_in_the_kernel_language_on_every_device(library_device, rng):
    codes, scales, x = rng.integers(0, 4, (5, 64)), rng.standard_normal((5, 2)), rng.standard_normal((2, 64))
    book = nn.WeightFormat("book", (nn.WeightField(2), nn.WeightField(cb.f32, 32)), _looked_up)
    layer = nn.Linear.from_pretrained(nn.PackedWeight(book, [codes, scales], codes.shape))
    weight = np.array([-1, -0.3, 0.3, 1])[codes] * np.where(scales > 0, scales, np.exp(scales)).repeat(32, 1)
    for call in (layer, cb.jit(layer)):
        np.testing.assert_allclose(call(cb.tensor(x)).numpy(), x @ weight.T, atol=1e-4)


@pytest.mark.parametrize("depth", [64, pytest.param(13, marks=pytest.mark.slow)])
def test_a_users_own_format(library_device, rng, depth):
    codes, scales = rng.integers(-2, 2, (9, depth)), rng.integers(-99, 99, (9, -(-depth // 4))) / 64
    shifts, x = rng.standard_normal((9, 1)), rng.standard_normal((2, depth))
    layer = nn.Linear(depth, 9, bias=False)
    layer.weight = nn.PackedWeight(CUBIC, [codes, scales, shifts], codes.shape)
    assert_close(layer(cb.tensor(x)), x @ (codes**3 * scales.repeat(4, 1)[:, :depth] + shifts).T)


@pytest.mark.parametrize("tails", [3, 1000])
def test_int4_has_less_error_than_q4_0_at_its_size(cpu, rng, tails):
    values, kind = rng.standard_t(tails, (64, 512)).astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    ours, theirs = nn.PackedWeight.quantize(values, "int4"), gguf.quantize(values, kind)
    assert ours.codes.size * 4 + ours.scales.size * 2 == theirs.size
    assert np.linalg.norm(ours().numpy() - values) < np.linalg.norm(gguf.dequantize(theirs, kind) - values)


@pytest.mark.parametrize(("width", "error"), [("int4", 0.09), ("int8", 0.008)])
@pytest.mark.slow
def test_quantizing_reads_nothing_back(vulkan, rng, monkeypatch, width, error):
    values = rng.standard_normal((12, 77)).astype(np.float16)
    with monkeypatch.context() as patch:
        patch.setattr(cb.Tensor, "numpy", None)
        weight = nn.PackedWeight.quantize(cb.tensor(values), width)
    assert weight().dtype is cb.f16
    assert np.linalg.norm(weight().numpy().astype(float) - values) < error * np.linalg.norm(values.astype(float))


def _write_in_place():
    nn.init.zeros_(nn.Linear.from_pretrained(nn.PackedWeight.quantize(np.ones((2, 32)), "int8")).weight)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.PackedWeight.from_gguf(bytes(84), "Q2_K", (1, 256)), "Q6_K, and not the format 'Q2_K'"),
        (lambda: nn.PackedWeight.from_gguf(bytes(35), "Q4_0", (2, 32)), "takes 36 bytes, not 35"),
        (lambda: nn.PackedWeight.from_gguf(bytes(36), "Q4_0", (32, 2)), "Is the shape reversed"),
        (lambda: nn.PackedWeight.quantize(np.ones((2, 32)), "int3"), "'int4' or 'int8', not 'int3'"),
        (lambda: nn.PackedWeight.quantize(np.ones(32), "int4"), "two or more axes"),
        (lambda: nn.PackedWeight(CUBIC, [[[2]], [[1]], [[0]]], (1, 1)), "field 0 of cubic holds -2 to 1, and not 2"),
        (lambda: nn.PackedWeight(CUBIC, [[[1]], [1], [[0]]], (1, 1)), r"field 1 of cubic must have shape \(1, 1\)"),
        (lambda: nn.WeightField(3), "1, 2, 4 or 8 bits"),
        (lambda: nn.WeightFormat("plain", CUBIC.fields, max), "decorated with @cb.func"),
        (lambda: nn.WeightFormat("short", CUBIC.fields[:2], _cubed), "`_cubed` must take the 2 fields of short"),
        (_write_in_place, "cannot be written in place"),
    ],
)
def test_mistakes(cpu, make, message):
    with pytest.raises(cb.CubeError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("Q4_K", 512), ("Q6_K", 256), ("Q5_0", 96), ("Q8_0", 160)])
def test_long_runs_are_staged_by_every_tiling(rng, name, depth):
    with posing(H100):
        weight, values = from_gguf(rng, name, (37, depth), dtype=cb.f16)
        x = cb.tensor(rng.standard_normal((19, depth)), cb.f16)
        tilings = fragment_tilings(cb.device())[:: 1 if name == "Q4_K" else 4]
        for number, tiling in enumerate(tilings):
            with multiplying_by(tiling, 1 + number % 2):
                assert_close(x @ weight().T, x.numpy() @ values.T, 2e-3)
