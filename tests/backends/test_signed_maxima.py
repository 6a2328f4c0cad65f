"""The workaround for Turnip changes no result. `tests/vendor_rig/checks.py` shows that it works there."""

import dataclasses

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array
from cubepy.backends.spirv.binary import Binary
from cubepy.backends.turnip import miscompiles_signed_max
from tests import rigs


@cb.kernel
def ordered(a: Array, b: Array, out: Array) -> None:
    i = cb.index()
    x, y = a[i], b[i]
    steps = x & 7
    while steps < 5:
        steps += 2
    small = max(x & 15, y & 7), x & 15 < y & 7
    for k, result in enumerate((max(x, y), max(x, 3), max(-3, y), x < y, x <= y, x > y, x >= y, x < 0, *small, steps)):
        out[k, i] = out.dtype(result)


@pytest.mark.parametrize("name", ["vulkan", "wgpu"])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_signed_integers_keep_their_order(name, dtype, monkeypatch):
    driver = (usual := rigs.open_device(name))._queue.driver
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, miscompiles_signed_max=True))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, low + 1, -4, -1, 0, 1, 2, 3, 4, high - 1, high], dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    steps = np.array([6, 5, 6, 5, 6, 5, 6, 7])[x & 7]
    small = np.maximum(x & 15, y & 7), x & 15 < y & 7
    maxima = np.maximum(x, y), np.maximum(x, 3), np.maximum(-3, y)
    expected = np.array([*maxima, x < y, x <= y, x > y, x >= y, x < 0, *small, steps], dtype)
    with rigs.without_programs(usual) as device:
        assert device._queue.target.miscompiles_signed_max
        a, b, out = (cb.tensor(each, dtype=dtype) for each in (x, y, np.zeros_like(expected)))
        ordered.forall(len(x))(a, b, out)
        np.testing.assert_array_equal(out.numpy(), expected)


def test_emitted_code_has_no_signed_maximum():
    arrays = np.zeros(4, np.int32), np.zeros(4, np.int32), np.zeros((11, 4), np.int32)
    assert not Binary(ordered.forall(4).emit("spirv", *arrays)).has_signed_max()


def test_only_the_releases_of_turnip_that_may_be_wrong_pay():
    assert miscompiles_signed_max("Turnip Adreno (TM) 740", (26, 1, 6))
    assert miscompiles_signed_max("Turnip Adreno (TM) 740", (26, 2, 5))
    assert not miscompiles_signed_max("Turnip Adreno (TM) 740", (26, 2, 6))
    assert not miscompiles_signed_max("Turnip Adreno (TM) 740", (25, 0, 7))
    assert not miscompiles_signed_max("AMD Radeon RX 6800 (RADV NAVI21)", (26, 1, 6))
