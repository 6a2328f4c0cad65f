"""Export, and bundles run from Python."""

import collections
import concurrent.futures
import dataclasses

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f16, f32, nn
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format.contents import LANGUAGES
from tests import rigs
from tests.deploy import models

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def exported(tmp_path):
    def export_and_load(model, example=X, **options):
        cb.deploy.export(model, example, tmp_path / "model.cube", **options)
        return cb.deploy.load(tmp_path / "model.cube")

    return export_and_load


def test_a_bundle_agrees_with_numpy_on_every_device(device, small_bundle):
    bundle = cb.deploy.load(small_bundle)
    for batch_size in (2, 1, 2):
        inputs = models.small_inputs(batch_size)
        models.assert_same(bundle(**inputs), models.small_outputs(**inputs))

    image = models.small_inputs(1)["image"]
    with pytest.raises(cb.BoundsError, match=r"models.py:\d+: in kernel `pick`, index -11 is out of .* length 10"):
        bundle(image, [-11])
    with pytest.raises(cb.KernelAssertionError, match=r"column 7 is 100% unlucky: True, 3\.5"):
        bundle(image, [7])
    models.assert_same(bundle(image, [3]), models.small_outputs(image, [3]))


def test_a_bundle_describes_itself(cpu, small_bundle):
    bundle = cb.deploy.load(small_bundle.read_bytes())
    assert bundle.inputs == (("image", (2, 3, 8, 8), cb.f32), ("columns", (2,), cb.i32))
    assert [str(spec) for spec in bundle.outputs] == [
        "raised: f32[2, 10]",
        "picked: f32[2]",
        "is_positive: bool[2, 10]",
    ]
    assert (bundle.batch_sizes, bundle.metadata, bundle.device) == ((1, 2), {"author": "é"}, cpu)
    assert all(tuple(kernel.codes) == LANGUAGES for kernel in bundles.read(small_bundle).kernels)


def test_a_bundle_holds_no_path_of_the_exporting_machine(small_bundle):
    codes = [code.inflated() for kernel in bundles.read(small_bundle).kernels for code in kernel.codes.values()]
    assert bytes(rigs.ROOT) not in b"".join([small_bundle.read_bytes(), *codes])


@pytest.mark.parametrize(
    ("args", "named", "error", "message"),
    [
        ((np.zeros((3, 3, 8, 8)), [0, 0, 0]), {}, ValueError, r"takes image \(2, 3, 8, 8\), columns \(2,\) or image"),
        ((np.zeros((2, 3, 8, 8)), [0]), {}, ValueError, r"not image \(2, 3, 8, 8\), columns \(1,\)"),
        ((np.zeros((1, 3, 8, 8), np.uint8), [0]), {}, TypeError, "`image` takes f32, not uint8"),
        ((np.zeros((1, 3, 8, 8)), [0.5]), {}, TypeError, "`columns` takes i32, not float64"),
        ((np.zeros((1, 3, 8, 8)), [1 << 40]), {}, OverflowError, "`columns`: 1099511627776 does not fit in i32"),
        ((np.full((1, 3, 8, 8), -1e39), [0]), {}, OverflowError, r"`image` holds -1e\+39, which is too large for f32"),
        ((0,), {}, ValueError, "inputs are image, columns, and it got 1 by position"),
        ((0,), {"column": 0}, ValueError, "column by name"),
        ((0, 0), {"image": 0}, ValueError, "image by name"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(cpu, small_bundle, args, named, error, message):
    with pytest.raises(error, match=message) as raised:
        cb.deploy.load(small_bundle)(*args, **named)
    assert isinstance(raised.value, cb.CubeError)


def test_threads_share_a_bundle(vulkan, small_bundle):
    bundle, image = cb.deploy.load(small_bundle), models.small_inputs(1)["image"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for k, outputs in enumerate(pool.map(lambda k: bundle(image * k / 40, [1]), range(40))):
            models.assert_same(outputs, models.small_outputs(image * k / 40, [1]))


def test_the_plan_does_not_depend_on_the_local_device_and_the_model_is_left_alone(vulkan, small_bundle, tmp_path):
    model = models.small()
    report = cb.deploy.export(model, tuple(models.small_inputs(2).values()), tmp_path / "m.cube", batch_sizes=(1, 2))
    here, on_cpu = bundles.read(tmp_path / "m.cube"), bundles.read(small_bundle)
    assert (here.kernels, here.entries[0].variants[0].steps) == (on_cpu.kernels, on_cpu.entries[0].variants[0].steps)
    assert all(k.units <= 128 and k.shared_bytes <= 16384 and len(k.written) <= 8 for k in here.kernels)
    assert model.training and model.dropout.training
    np.testing.assert_array_equal(model.norm.running_mean.numpy(), models.WEIGHTS["norm.running_mean"])
    assert report.file_size == (tmp_path / "m.cube").stat().st_size
    assert report.errors["raised"].largest < 1e-5
    assert f"peak memory: {sum(buffer.size for buffer in here.buffers):,} bytes" in str(report)


def test_temporaries_share_memory(cpu, tmp_path):
    def chain(x):
        for _ in range(12):
            x = cb.tanh(x @ x)
        return x

    report = cb.deploy.export(chain, np.eye(32), tmp_path / "m.cube")
    assert report.peak_memory <= 256 + 4 * 32 * 32 * 4  # the input, the output and two more


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Answer:
    total: cb.Tensor
    parts: tuple
    absent: None = None


def test_results_keep_their_form(cpu, exported):
    np.testing.assert_array_equal(exported(lambda x: -x)(X), -X)
    assert [y.tolist() for y in exported(lambda x: [-x])(X)] == [(-X).tolist()]
    pair = exported(lambda x: Pair(-x, x))
    assert ([spec.name for spec in pair.outputs], type(pair(x=X))) == (["low", "high"], tuple)
    assert list(exported(lambda x: Answer(-x, (x, x)))(X)) == ["total", "parts.0", "parts.1"]
    renamed = exported(lambda x: {"y": -x}, input_names="a b", output_names=["ü"])
    np.testing.assert_array_equal(renamed(**{"a b": X})["ü"], -X)


def test_inputs_by_keyword_keep_the_models_order(cpu, exported):
    def model(a, b, **more):
        return a - 2 * b + 4 * more["c"]

    example = {"c": X[0], "b": X, "a": X}
    bundle = exported(model, example, batch_sizes=None)
    assert [spec.name for spec in bundle.inputs] == ["a", "b", "c"]
    np.testing.assert_allclose(bundle(3 * X, X, X[1]), X + 4 * X[1], atol=1e-5)
    renamed = exported(model, example, input_names=["C", "B", "A"])
    np.testing.assert_allclose(renamed(A=3 * X, B=X, C=X[1]), X + 4 * X[1], atol=1e-5)


def test_outputs_may_be_inputs_weights_constants_views_and_empty(vulkan, exported):
    weight = cb.tensor([1.0, 0.0, 0.0])

    def model(x, unused):
        x[0] = 5.0
        return x, x, weight, cb.zeros(3), cb.tensor([7, 8]), x.T[1:], x[:0], x.sum()

    bundle, written = exported(model, (X, np.zeros((0, 2)))), np.concatenate([np.full((1, 4), 5), X[1:]])
    for _ in range(2):
        expected = [written, written, [1, 0, 0], [0, 0, 0], [7, 8], written.T[1:], X[:0], written.sum()]
        for found, array in zip(bundle(X, np.zeros((0, 2))), expected, strict=True):
            assert found.shape == np.shape(array)
            np.testing.assert_allclose(found, array, rtol=1e-6)


def test_every_dtype_goes_in_and_out(vulkan, exported):
    dtypes = (cb.bool, cb.i8, cb.u8, cb.i32, cb.u32, cb.f16, cb.bf16, cb.f32)
    example = [cb.tensor([1, 0, 100], dtype) for dtype in dtypes]
    bundle = exported(lambda *arrays: [cb.flip(x) for x in arrays], example)
    assert [spec.dtype for spec in bundle.outputs] == [x.dtype for x in example]
    for found, x in zip(bundle(*example), example, strict=True):
        np.testing.assert_array_equal(found, x.numpy()[::-1], strict=True)


@cb.kernel
def weighted(weights: tuple, x: Array[f32]) -> None:
    for k in cb.unroll(range(len(weights))):
        x.flat[cb.index()] += weights[k] * k


@pytest.mark.parametrize("name", ["cpu", "vulkan", "wgpu"])
def test_scalars_beyond_the_push_constants(name, exported):
    def model(x):
        weighted.forall(x.size)(tuple(np.arange(40.0).tolist()), x)
        return x

    with rigs.open_device(name):
        np.testing.assert_allclose(exported(model)(X), X + (np.arange(40) ** 2).sum(), rtol=1e-6)


def test_a_function_runs_its_modules_in_eval_mode_and_a_compiled_model_is_its_module(cpu, exported):
    dropout = nn.Dropout(0.9)
    np.testing.assert_array_equal(exported(lambda x: dropout(x))(X), X)
    linear = nn.Linear(4, 2)
    expected = X @ linear.weight.numpy().T + linear.bias.numpy()
    np.testing.assert_allclose(exported(nn.compile(linear))(input=X), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["cpu", "vulkan", "wgpu", "metal", "vulkan-swiftshader"])
def test_the_mobile_profile_has_halves_and_planes(name, tmp_path):
    x = np.arange(64, dtype=np.float16)
    with cb.device("cpu"):
        cb.deploy.export(models.with_planes, x, tmp_path / "m.cube", profile="mobile")
    assert ("f16", "planes") in [kernel.features for kernel in bundles.read(tmp_path / "m.cube").kernels]
    with rigs.needing(device := rigs.open_device(name), "f16", "planes"):
        np.testing.assert_array_equal(cb.deploy.load(tmp_path / "m.cube", device)(x), x + 0.5)


@cb.kernel
def staging(x: Array[f32], size: cb.Const[int]) -> None:
    staged = cb.shared(f32, size)
    staged[cb.UNIT_POS] = 1.0
    x[0, 0] = staged[cb.UNIT_POS]


@cb.kernel
def chatty(x: Array[f32]) -> None:
    if x[0, 0] > 100:
        print(x[0, 0])


class Remembering(nn.Module):
    last = 0.0

    def forward(self, x):
        self.last = x + self.last
        return self.last


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: staging[1, 256](x, 256) or x, {}, "kernel `staging` is 256 units, and the portable profile allows"),
        (
            lambda x: staging[1, 1](x, 8192) or x,
            {"profile": "mobile"},
            "`staging` needs 32,768 bytes .* mobile profile",
        ),
        (
            lambda x: models.with_planes(cb.zeros(64, f16)),
            {},
            "`half_plane_sums` needs plane operations, which the portable",
        ),
        (lambda x: x.astype(cb.i64), {}, "64-bit"),
        (lambda x: chatty.forall(1)(x) or x, {}, "kernel `chatty` prints"),
        (lambda x: x * x.sum().item(), {}, "reads a tensor back"),
        (lambda x: cb.seed(1) or x, {}, "calls cb.seed"),
        (Remembering, {}, "changes its own state"),
        (lambda x: None, {}, "must return tensors"),
        (lambda x: (x, 3), {}, "returned a int"),
        (lambda x: cb.unstack(x), {"batch_sizes": [2]}, "outputs depends on the sizes"),
        (lambda x: x, {"batch_sizes": 4}, "list of positive integers"),
        (lambda x: x, {"batch_sizes": [0]}, "list of positive integers"),
        (lambda x: x[:, 0] + 1, {"batch_sizes": [1 << 24]}, "`x` .* 268,435,456 bytes, and the portable profile"),
        (lambda x: x, {"batch_sizes": [1 << 30]}, "`x` of shape .* the portable profile allows"),
        (lambda x: x, {"batch_sizes": np.array(4)}, "list of positive integers"),
        (lambda x: x, {"input_names": 3}, "input_names is a list of strings, not a int"),
        (lambda x: (x, x), {"output_names": {"a", "b"}}, "output_names is a list of strings, not a set"),
        (lambda x: x, {"metadata": np.array(["a", "b"])}, "metadata is a dict of strings"),
        (lambda x: x, {"profile": "phone"}, "no profile 'phone'"),
        (lambda x: x, {"weights": "int2"}, "int2"),
        (lambda x: (x, x), {"output_names": ["a", "a"]}, "2 outputs, which need distinct names"),
        (lambda x: x, {"input_names": ["a\0"]}, "NUL"),
        (lambda x: x, {"metadata": {"labels": ["cat"]}}, "must be a string"),
        (lambda x: x, {"metadata": {"cubepy.profile": ""}}, "reserved"),
    ],
)
def test_what_a_bundle_cannot_do_is_named_and_the_old_file_stays(cpu, tmp_path, model, options, message):
    (path := tmp_path / "m.cube").write_text("old")
    with pytest.raises(cb.CubeError, match=message):
        cb.deploy.export(model() if isinstance(model, type) else model, X, path, **options)
    assert path.read_text() == "old"


def test_missing_files_and_folders_are_named(cpu, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        cb.deploy.load(tmp_path / "absent.cube")
    with pytest.raises(FileNotFoundError, match="absent"):
        cb.deploy.export(lambda x: x, X, tmp_path / "absent" / "m.cube")
