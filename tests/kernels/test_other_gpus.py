"""What is chosen for other vendors' GPUs gives right answers, on `cpu` with their planes and fragments."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from cubepy.backends.cpu import memory, planes
from cubepy.backends.driver import DISCRETE, Adapter, FragmentShape, Limits
from cubepy.backends.hardware import identify
from cubepy.dsl.types import F32
from cubepy.kernels.attention import fragments, tiles
from cubepy.kernels.heuristics import attention, matmul
from cubepy.kernels.heuristics.occupancy import has_registers
from cubepy.nn import functional as F
from cubepy.runtime.profiles import PROFILES
from tests import rigs
from tests.kernels.forcing import REGISTER_TILINGS, multiplying_by, patched, slow
from tests.kernels.test_attention_kernels import drawn, require_attention


def limits_for(name, plane_sizes, plane_size, shared_kib, shape=None, totals=("f16", "f32"), has_bf16=True):
    offered = tuple(FragmentShape(*shape, total) for total in totals) if shape else ()
    hardware = identify(Adapter(name, DISCRETE), "", plane_sizes=plane_sizes)
    for_bf16 = tuple(shape for shape in offered if has_bf16 and shape.total == "f32")
    return Limits(1024, shared_kib << 10, 32, 1 << 30, plane_size, offered, hardware, for_bf16)


# The vendor rig checks its own against what their drivers report.
WITH_FRAGMENTS = {
    "rdna3": limits_for("AMD Radeon RX 7900 XTX", (32, 64), 64, 64, (16, 16, 16), has_bf16=False),
    "arc": limits_for("Intel Arc A770", (8, 32), 16, 48, (8, 8, 16), ("f32",)),
    "xe2": limits_for("Intel Arc B580", (16, 32), 16, 48, (8, 16, 16)),
    "apple": limits_for("Apple M1", (32, 32), 32, 32, (8, 8, 8), has_bf16=False),
}
RDNA4 = limits_for("AMD Radeon RX 9070 XT", (32, 64), 64, 64, (16, 16, 16))
H100 = limits_for("NVIDIA H100", (32, 32), 32, 48, (16, 16, 16))


@contextlib.contextmanager
def posing(limits):
    with (
        rigs.open_device("cpu-audit") as device,
        patched(device._queue, "limits", limits),
        patched(device._queue.driver, "limits", limits),
        patched(planes, "PLANE_SIZE", limits.plane_size or 32),
        patched(memory, "PLANE_SIZE", planes.PLANE_SIZE),
    ):
        yield


def require_product_and_convolution(rng, tiling, dtype):
    """Small whole numbers make every sum exact. The tiles are ragged, and the last step is short."""
    rows, columns, depth = tiling.rows + 3, tiling.columns + 8, 2 * tiling.depth + 8
    a, b, images, filters = (
        rng.integers(-2, 3, shape) for shape in ((rows, depth), (depth, columns), (1, 8, 6, 6), (8, 8, 3, 3))
    )
    for splits in (1, 2):
        with multiplying_by(tiling, splits):
            np.testing.assert_array_equal((cb.tensor(a, dtype) @ cb.tensor(b, dtype)).numpy(), a @ b)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (2, 3))
    with multiplying_by(tiling):
        found = F.conv2d(cb.tensor(images, dtype), cb.tensor(filters, dtype)).numpy()
    np.testing.assert_array_equal(found, np.einsum("nchwij,ocij->nohw", windows, filters))


@pytest.mark.parametrize("tiling", [*map(slow, REGISTER_TILINGS), *matmul.LEAN_TILINGS], ids=str)
def test_each_register_tiling(rng, tiling):
    with posing(WITH_FRAGMENTS["rdna3"]):
        require_product_and_convolution(rng, tiling, cb.f32)


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        pytest.param(name, tiling, id=f"{name}-{tiling}", marks=[pytest.mark.slow] * (name != "xe2"))
        for name, limits in WITH_FRAGMENTS.items()
        for tiling in matmul.fragment_tilings(limits)
        if has_registers(limits, tiling.registers)
    ],
)
def test_each_fragment_tiling_that_can_come_first(rng, name, tiling):
    with posing(WITH_FRAGMENTS[name]):
        require_product_and_convolution(rng, tiling, cb.f16)


def rising(rng, queries, keys, features, values):
    query, key, value = (x[:, :1] for x in drawn(rng, queries, keys, features, values))
    query[..., 0], key[..., 0] = np.linspace(-1, 9, queries), np.arange(keys) / 4
    return query, key, value


@pytest.mark.parametrize(("features", "values"), [(64, 64), (128, 128), (32, 96)])
@pytest.mark.parametrize(("name", "cores"), [("xe2", 20), slow("rdna3", 1), slow("rdna3", 96), slow("apple", 8)])
def test_attention_on_matrix_units(rng, name, cores, features, values):
    limits = WITH_FRAGMENTS[name]
    with posing(replace(limits, hardware=replace(limits.hardware, cores=cores))):
        plan = require_attention(*rising(rng, 70, 75, features, values), cb.f16, is_causal=values == 96)
    assert plan.kernels[0].startswith(fragments.fragment_attention.__name__)


@pytest.mark.parametrize(
    ("group_size", "features", "values", "kind", "dtype"),
    [(8, 8, 20, "padding", cb.f32), (16, 64, 64, "causal", cb.f32), (32, 128, 12, "added", cb.f16)],
)
def test_tiled_attention(library_device, rng, group_size, features, values, kind, dtype):
    padding = rng.random((2, 1, 1, 75)) < 0.5
    padding[0, ..., :40], padding[1] = False, False
    mask = {"causal": None, "padding": padding, "added": 3 * rng.standard_normal((69, 75), np.float32)}[kind]
    with patched(attention, "choose", lambda *_: tiles.Tiling(group_size)):
        require_attention(*rising(rng, 69, 75, features, values), dtype, mask, is_causal=kind == "causal")


def test_tiled_attention_keeps_a_nan_and_an_infinity_where_they_belong(rng):
    query, key, value = drawn(rng, 21, 21)
    key[0, 0, 9, 3], value[1, 1, 20, 5] = np.nan, np.inf
    with posing(PROFILES["mobile"].limits):
        causal, whole = (
            F.scaled_dot_product_attention(*(cb.tensor(x, cb.f32) for x in (query, key, value)), is_causal=flag).numpy()
            for flag in (True, False)
        )
    assert np.isfinite(causal[0, 0, :9]).all() and np.isnan(causal[0, 0, 9:]).all()
    assert np.isposinf(whole[1, 1, :, 5]).all() and np.isfinite(whole[1, 1, :, :5]).all()


def kinds_offered(limits):
    offered, real = [], matmul.choices

    def choices(problem, *_):
        offered.extend(real(problem._replace(sizes=problem.sizes._replace(rows=999, columns=999, depth=999)), limits))
        return [matmul.Choice(REGISTER_TILINGS[-1], 1)]

    with posing(H100), patched(matmul, "choices", choices):
        (cb.ones((8, 8), cb.f16) @ cb.ones((8, 8), cb.f16)).numpy()
    return [str(choice).split()[0] for choice in offered]


def test_both_kinds_of_tiling_are_candidates_and_real_matrix_units_come_first():
    assert kinds_offered(WITH_FRAGMENTS["xe2"])[:2] == ["fragments", "registers"]
    assert kinds_offered(WITH_FRAGMENTS["arc"])[:2] == ["registers", "fragments"]
    *others, last = kinds_offered(H100)
    assert (set(others), last) == ({"fragments"}, "registers")


@pytest.mark.parametrize(
    ("name", "driver", "expected"),
    [
        ("AMD Radeon RX 6800 XT", "AMD proprietary driver", False),
        ("AMD Radeon(TM) 680M", "AMD proprietary driver", False),
        ("AMD Radeon(TM) 780M Graphics", "AMD proprietary driver", True),
        ("AMD Radeon RX 9070 XT", "AMD proprietary driver", True),
        ("AMD Radeon Graphics", "radv Mesa 26.1.6", True),
        ("Qualcomm Adreno (TM) 830", "", False),
    ],
)
def test_whether_matrix_units_are_real(name, driver, expected):
    assert identify(Adapter(name, DISCRETE), driver).has_matrix_units == expected


def test_nvidia_is_offered_only_the_tilings_that_were_timed():
    assert list(matmul.register_tilings(H100, F32)) == REGISTER_TILINGS
