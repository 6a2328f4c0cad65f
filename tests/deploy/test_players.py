"""The C and JavaScript players give what NumPy does."""

import re

import numpy as np
import pytest

import cubepy as cb
from tests import rigs
from tests.deploy import models, players

DTYPES = (cb.bool, cb.i8, cb.u8, cb.i32, cb.u32, cb.f16, cb.bf16, cb.f32)


@pytest.mark.parametrize("name", [*players.ON_THIS_MACHINE, pytest.param("arm64", marks=pytest.mark.slow)])
def test_the_small_model_and_its_faults(name, small_bundle):
    two, one = models.small_inputs(2), models.small_inputs(1)
    calls = [two, {**one, "columns": [-11]}, one, {**one, "columns": [7]}, two]
    results = players.find(name).run(small_bundle, calls)
    for inputs, outputs in zip(calls[::2], results[::2], strict=True):
        models.assert_same(outputs, models.small_outputs(**inputs))
    assert results[1].code == results[3].code == "kernel-fault"
    assert re.search(r"models.py:\d+: in kernel `pick`, index -11 is out of .* length 10", results[1].message)
    assert "column 7 is 100% unlucky: True, 3.5" in results[3].message


@pytest.mark.parametrize("name", players.ON_THIS_MACHINE)
def test_a_sum_that_overflows(name, tmp_path):
    with cb.device("cpu"):
        cb.deploy.export(lambda x: x.sum(), np.array([1, 2, 3]), tmp_path / "sum.cube")
    calls = [{"x": np.array([2**31 - 1, 2, last], np.int32)} for last in (3, -3)]
    failure, outputs = players.find(name).run(tmp_path / "sum.cube", calls)
    assert failure.code == "kernel-fault"
    assert failure.message.startswith("overflow: the result of sum does not fit in i32")
    assert outputs["output"] == 2**31 - 2


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Every dtype, sizes that are not whole words, nothing at all, and a weight of more than one upload."""
    values = [1, 0, 100], [-1e-7, 65504, 1 / 3]
    with cb.device("cpu"):
        table = cb.tensor(np.arange(1_200_000, dtype=np.float32))
        example = {str(dtype): cb.tensor(values[dtype.is_float], dtype) for dtype in DTYPES} | {
            "none": cb.zeros((0, 2))
        }

        def model(**inputs):
            far = table[inputs["i32"] * 11_999]
            return {name: cb.flip(x) for name, x in inputs.items()} | {"far": far, "same": inputs["u8"]}

        cb.deploy.export(model, example, path := tmp_path_factory.mktemp("awkward") / "awkward.cube")
    inputs = {name: x.numpy() for name, x in example.items()}
    expected = {name: x[::-1] for name, x in inputs.items()} | {"far": inputs["i32"] * 11_999, "same": inputs["u8"]}
    return path, inputs | {"f16": np.float32(values[1]), "bf16": np.float32(values[1])}, expected


@pytest.mark.parametrize("name", ["vulkan", "wgpu", "chromium"])
def test_awkward_tensors(name, awkward):
    path, inputs, expected = awkward
    models.assert_same(*players.find(name).run(path, [inputs]), expected, tolerance=0)


@pytest.mark.parametrize("name", ["cpu", "chromium"])
def test_a_float_that_would_round_to_infinity_is_refused(name, awkward):
    path, inputs, _ = awkward
    least = {"f16": np.float32(65520), "bf16": np.uint32(0x7F7F8000).view(np.float32)}  # halfway, which rounds up
    calls = [inputs | {key: np.float32([np.inf, np.nextafter(-x, np.float32(0)), 0])} for key, x in least.items()]
    calls += [inputs | {key: np.float32([np.inf, -x, 0])} for key, x in least.items()]
    if name == "cpu":
        bundle, results = cb.deploy.load(path, "cpu"), []
        for call in calls:
            try:
                results.append(bundle(**call))
            except OverflowError as error:
                results.append(error)
    else:
        results = players.find(name).run(path, calls)
    for key, fitting, refused in zip(least, results[:2], results[2:], strict=True):
        assert np.isinf(fitting[key]).tolist() == [False, False, True]
        assert re.search(f"input `{key}` holds -.*, which is too large for {key}", str(refused))


@pytest.mark.parametrize("name", players.ON_THIS_MACHINE)
def test_the_mobile_profile_runs_or_is_refused_by_name(name, tmp_path):
    x = np.arange(64, dtype=np.float16)
    with cb.device("cpu"):
        cb.deploy.export(models.with_planes, x, tmp_path / "mobile.cube", profile="mobile")
    (result,) = players.find(name).run(tmp_path / "mobile.cube", [{"x": x}])
    if name != "chromium" and "f16" in rigs.open_device(name).features:
        models.assert_same(result, {"output": x + 0.5}, tolerance=0)
    else:
        assert result.code == "unsupported"
        assert re.match("kernel `half_plane_sums` needs f16 arithmetic, .* the portable profile", result.message)
