"""The C and JavaScript players give what NumPy does."""

import functools
import re
import struct
import zlib

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy.format import writer
from tests import rigs
from tests.deploy import models, players, probes
from tests.deploy.players import RESET, Call, Seed

DTYPES = (cb.bool, cb.i8, cb.u8, cb.i32, cb.u32, cb.f16, cb.bf16, cb.f32)
PLAYERS = ("cpu", "vulkan", "wgpu", "chromium")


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


def adding(rows, columns, value=None, y_rows=None):
    x = np.arange(8, 8 + rows * columns, dtype=np.int32).reshape(rows, columns)
    return Call("add", {"x": x if value is None else x * 0 + value, "y": np.zeros(y_rows or rows, np.int8)})


@pytest.mark.parametrize("name", PLAYERS)
def test_dims_entries_state_and_seeds(name, probe_bundle):
    peek, seed = Call("peek", {}), 2**64 - 2**31
    sizes = [(1, 2), (3, 98), (3, 98), (0, 8), (4, 500), (1, 100), (2, 4)]
    calls = [
        peek,
        *(adding(*each) for each in sizes),
        Seed(seed),
        peek,
        RESET,
        peek,
        adding(2, 4),
        RESET,
        adding(4, 500),
    ]
    state, random, expected = probes.START.copy(), probes.RANDOM.copy(), []
    for call in calls:
        if call == RESET:
            state = probes.START.copy()
        elif isinstance(call, Seed):
            random[:4] = seed % 2**32, seed >> 32, 0, 0
        elif call is peek:
            expected.append({"state": state.copy(), "random": random.copy(), "weight": probes.WEIGHT})
        else:
            x = call.inputs["x"]
            state[: x.size] += x.ravel() * (1 if x.shape[1] < 100 else 2)
            expected.append({"total": state[: x.size].copy()})
    for found, wanted in zip(filter(None, players.find(name).run(probe_bundle, calls)), expected, strict=True):
        models.assert_same(found, wanted, tolerance=0)


@pytest.mark.parametrize("name", ["vulkan", "chromium"])
def test_sizes_out_of_bounds_are_refused_with_the_dims_name(name, probe_bundle):
    calls = {
        "dim `rows` must be from 0 to 4, and axis 0 of input `x` is 5": adding(5, 2),
        "dim `columns` must be from 2 to 501, and axis 1 of input `x` is 0": adding(1, 0),
        "dim `columns` must be a multiple of 2, and axis 1 of input `x` is 501": adding(1, 501),
        "dim `rows` is 2, but axis 0 of input `y` is 3": adding(2, 2, y_rows=3),
    }
    *failures, after = players.find(name).run(probe_bundle, [*calls.values(), Call("peek", {})])
    assert failures == [("bad-argument", message) for message in calls]
    assert np.array_equal(after["state"], probes.START)


@pytest.mark.parametrize("name", PLAYERS)
def test_after_a_fault_state_must_be_reset(name, probe_bundle):
    calls = [adding(1, 2), adding(1, 2, value=7), Call("peek", {}), adding(1, 2), RESET, adding(1, 2)]
    before, fault, *refused, _, after = players.find(name).run(probe_bundle, calls)
    assert "seven" in fault.message and all("reset" in each.message for each in refused)
    models.assert_same(after, before, tolerance=0)


@pytest.mark.parametrize("name", ["cpu", "vulkan", "chromium"])
def test_expressions_are_evaluated_as_in_python_or_refused(name, tmp_path):
    refused = [(probes.calculator(f"{k}", [each]), reason) for k, (each, reason) in enumerate(probes.UNDEFINED)]
    refused += [
        (probes.calculator("negative", axis=("*", "n", -1)), "an axis is out of range"),
        (probes.calculator("wraps", axis=("*", "n", 2**32)), "an axis is out of range"),
        (probes.calculator("long", axis=("*", "n", 2**29)), "a tensor is larger than its buffer"),
        (probes.calculator("wide", cubes=("*", "n", 2**30)), "a step's grid is out of range"),
        (probes.calculator("backwards", cubes=("*", "n", -1)), "a step's grid is out of range"),
        (probes.calculator("idle", work=("*", "n", -1)), "a step's work is out of range"),
        (probes.calculator("guarded", [("//", 1, 0)], guards=[1, ("<", "n", 2)]), "no plan for these"),
    ]
    entries = *(entry for entry, _ in refused), probes.calculator("sound", probes.SOUND, guards=[2**32])
    (path := tmp_path / "sizes.cube").write_bytes(b"".join(writer.encode(probes.contents()._replace(entries=entries))))
    *failures, found = players.find(name).run(path, [Call(each.name, {"x": np.zeros(2, np.int32)}) for each in entries])
    for failure, (entry, reason) in zip(failures, refused, strict=True):
        assert reason in failure.message, entry.name
    assert found["words"].tolist() == [probes.value_of(each, 2) % 2**32 for each in probes.SOUND]


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    """An exported bundle that sums its draws, and what the same calls give with no bundle."""

    def draw():
        total[...] += cb.uniform(5)
        return total

    with cb.device("cpu"):
        total, expected = cb.zeros(5), []
        cb.deploy.export(draw, (), path := tmp_path_factory.mktemp("sampler") / "sampler.cube")
        for call in (calls := [Seed(0), {}, {}, RESET, {}, Seed(2**40 + 7), {}]):
            if call == RESET:
                total[...] = 0
            elif call:
                cb.seed(call.value)
            else:
                expected.append({"output": draw().numpy().copy()})
    return path, calls[1:], expected  # a bundle starts with a seed of 0


@pytest.mark.parametrize("name", PLAYERS[1:])
def test_random_numbers_have_pythons_bits(name, sampler):
    path, calls, expected = sampler
    for found, wanted in zip(filter(None, players.find(name).run(path, calls)), expected, strict=True):
        models.assert_same(found, wanted, tolerance=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["vulkan", "chromium"])
def test_a_file_may_pass_4_gib(name, tmp_path):
    """The last buffer's data is moved beyond a hole."""
    data, hole = bytearray(b"".join(writer.encode(probes.contents()))), 1 << 32
    start = len(data) - 8
    at = data.index(struct.pack("<QI", start, 8))
    struct.pack_into("<Q", data, at, start + hole)
    struct.pack_into("<Q", data, 16, len(data) + hole)
    checksum = functools.reduce(
        lambda crc, part: zlib.crc32(part, crc), [data[16:start], *[bytes(1 << 24)] * 256, data[start:]], 0
    )
    struct.pack_into("<I", data, 12, checksum)
    with (path := tmp_path / "far.cube").open("wb") as file:
        file.write(data[:start])
        file.seek(start + hole)
        file.write(data[start:])
    (found,) = players.find(name).run(path, [Call("peek", {})])
    assert np.array_equal(found["weight"], probes.WEIGHT)


@pytest.mark.parametrize("name", PLAYERS)
def test_a_stored_bundle_of_format_2(name):
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    calls = [
        Call("add", {"x": x}),
        Call("add", {"x": x[:1]}),
        Seed(7),
        Call("noisy", {}),
        RESET,
        Seed(7),
        Call("noisy", {}),
    ]
    doubled, nothing, _, noisy, _, _, after_reset = players.find(name).run(models.FORMAT_2, calls)
    with cb.device("cpu"):
        cb.seed(7)
        noise = cb.uniform(2).numpy()
    np.testing.assert_array_equal(doubled["output"], 2 * x[1:])
    assert nothing["output"].shape == (0, 2)
    np.testing.assert_allclose([noisy["output"], after_reset["output"]], np.add(noise, [[13, 17], [1, 2]]), rtol=1e-6)
