"""Host and device memory over long runs: of training steps, of launches, and of kernels that are dropped."""

import gc
import sys

import numpy as np
import pytest

import cubepy as cb
from benchmarks.test_fusion import make_step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

WRAPS = {"eager": lambda step: step, "replayed": cb.jit}


def resident_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) * 1024


def require_flat(name, device, step, settling, steps, capsys):
    """`step(k)` gives the loss of step `k`."""
    readings = []
    for first, last in ((0, settling), (settling, settling + steps)):
        for k in range(first, last):
            loss = step(k)
        assert np.isfinite(loss.item())
        gc.collect()
        readings.append((sys.getallocatedblocks(), resident_bytes(), device.memory_usage().reserved))
    blocks, host, reserved = (after - before for before, after in zip(*readings, strict=True))
    with capsys.disabled():
        print(
            f"\n{name} on {device.kind}: {blocks:+,} Python blocks, {host / 2**20:+.1f} MiB resident, "
            f"{reserved / 2**20:+.1f} MiB of device memory"
        )
    assert blocks < 0.02 * readings[0][0]
    assert host < 16 << 20
    assert reserved < 8 << 20


@pytest.mark.parametrize("how", WRAPS)
class TestFlatMemory:
    def test_one_shape(self, gpu, how, capsys):
        step, batch = make_step(cb, gpu)
        step = WRAPS[how](step)
        require_flat(f"10,000 {how} steps", gpu, lambda k: step(*batch), 200, 10_000, capsys)

    def test_changing_shapes(self, gpu, how, capsys):
        """More shapes come first than any cache holds."""
        step, _ = make_step(cb, gpu)
        step, sizes = WRAPS[how](step), np.random.default_rng(0).permutation(np.arange(1, 1301))

        def new_shape(k):
            return step(cb.tensor(np.ones((sizes[k], 784), np.float32)), cb.tensor(np.zeros(sizes[k], np.int32)))

        require_flat(f"600 new shapes, {how}", gpu, new_shape, 700, 600, capsys)


def adding(amount):
    @cb.kernel
    def add(x: cb.Array[cb.i32]) -> None:
        x[cb.index()] += amount

    return add.forall(1)


def test_a_million_launches(gpu, capsys):
    add, count = adding(1), cb.tensor([0])
    require_flat("1,000,000 launches", gpu, lambda k: add(count) or count, 10_000, 1_000_000, capsys)
    assert count.item() == 1_010_000


def test_ten_thousand_dropped_kernels(gpu, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    total = cb.tensor([0])
    require_flat("10,000 dropped kernels", gpu, lambda k: adding(k)(total) or total, 1000, 10_000, capsys)
    assert total.item() == sum(range(11_000))
