"""Memory is reused, bounded and given back. benchmarks/test_memory.py holds the long runs."""

import gc
import sys
import weakref

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, i32
from cubepy.runtime.device import Device
from tests import rigs
from tests.runtime.processes import run_python

MIB = 1 << 20


@pytest.fixture(params=["cpu", "vulkan", "wgpu"])
def kind(request):
    return rigs.open_device(request.param).kind


def block(size):
    return cb.tensor(np.ones(size, np.uint8))


def test_freed_memory_is_reused(kind):
    device, size = cb.device(kind, tasks_max=3), 1 << 20
    before = device.memory_usage().used
    x = cb.tensor(np.zeros(size, np.uint8), device=device)
    used, reserved = device.memory_usage()
    assert used - before == size
    for k in range(20):
        del x
        assert device.memory_usage().used == before
        x = cb.tensor(np.full(size - k, k, np.uint8), device=device)
    assert device.memory_usage() == (used, reserved)
    assert (x.numpy() == 19).all()


def test_ever_new_sizes_do_not_pile_up(kind):
    device = cb.device(kind, tasks_max=3)
    for size in range(1 << 18, 4 << 20, 1 << 17):
        cb.tensor(np.zeros(size, np.uint8), device=device)
    assert device.memory_usage().reserved <= 8 << 20


def test_memory_limit_raises_and_loses_nothing(kind):
    with cb.device(kind, memory_limit=1 << 20) as device:
        x, hog = cb.tensor(np.ones(100_000)), cb.tensor(np.ones(100_000))
        pending = x + 1
        with pytest.raises(MemoryError, match="memory_limit is 1,048,576") as caught:
            pending.numpy()
        assert isinstance(caught.value, cb.DeviceError)
        del hog
        assert (pending.numpy() == 2).all()
        assert device.memory_usage().reserved <= 1 << 20


class Meter:
    """A Vulkan driver's own account of the memory that it holds, which it refuses to let pass `capacity`."""

    def __init__(self, vulkan, monkeypatch, capacity, limit=None):
        from cubepy.backends.vulkan import api, driver

        fresh = driver.VulkanDriver(vulkan._queue.driver._physical)
        self.device, self.held, self.peak = Device._open("vulkan", "metered", fresh, 64, limit, False), {}, 0
        functions = fresh._device
        allocate, free = functions.AllocateMemory, functions.FreeMemory

        def metered(device, info, callbacks, memory):
            if sys._getframe(2).f_code.co_name == "staging":  # the host's memory
                return allocate(device, info, callbacks, memory)
            if sum(self.held.values()) + info.allocationSize > capacity:
                api.check(api.VK.ERROR_OUT_OF_DEVICE_MEMORY, "vkAllocateMemory")
            allocate(device, info, callbacks, memory)
            self.held[memory[0]] = info.allocationSize
            self.peak = max(self.peak, sum(self.held.values()))

        monkeypatch.setattr(functions, "AllocateMemory", metered)
        monkeypatch.setattr(functions, "FreeMemory", lambda *given: (self.held.pop(given[1], 0), free(*given)))


def test_a_full_device_first_gets_back_the_pool_and_then_raises_and_lives(vulkan, monkeypatch):
    with Meter(vulkan, monkeypatch, capacity=6 * MIB).device:
        kept = block(MIB)
        block(2 * MIB)  # which is left idle, with its upload still queued
        large = block(4 * MIB)
        with pytest.raises(cb.OutOfMemoryError, match="2,097,152 bytes are needed with 5,242,880 in use"):
            block(2 * MIB)
        del large
        assert block(2 * MIB).numpy().all() and kept.numpy().all()


FILLING = """
import resource, cubepy as cb
x = cb.ones(4 << 20)
assert (x + x)[3].item() == 2
with open("/proc/self/statm") as sizes:
    resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * resource.getpagesize() + (200 << 20), -1))
held = []
try:
    while len(held) < 40:
        cb.realize(y := x + x)
        held.append(y)
        assert y[3].item() == 2
except cb.OutOfMemoryError:
    print("full", len(held) > 2)
del held, y
print((x + x)[3].item())
"""


def test_a_host_that_grants_no_more_memory_is_an_error_and_not_a_crash(kind, tmp_path):
    driver = cb.device(kind)._queue.driver
    if sys.platform != "linux" or not (driver.is_host or driver.is_software):
        pytest.skip("it limits a Linux process, and so only a device that runs on the host")
    assert run_python(tmp_path, FILLING, CUBEPY_DEVICE=kind) == "full True\n2.0\n"


def test_the_limit_holds_for_blocks_that_queued_work_has_yet_to_give_back(vulkan, monkeypatch):
    meter = Meter(vulkan, monkeypatch, capacity=64 * MIB, limit=3 * MIB)
    with meter.device:
        for eighths in range(9, 21):
            block(eighths * MIB // 8)
    assert 2 * MIB < meter.peak <= 3 * MIB


def test_tensors_that_only_a_cycle_holds_do_not_fill_the_device(cpu):
    gc.disable()
    try:
        with cb.device("cpu", memory_limit=3 * MIB):
            cycle = [block(2 * MIB)]
            cycle.append(cycle)
            del cycle
            assert block(2 * MIB).numpy().all()
    finally:
        gc.enable()


def test_a_replay_that_runs_out_of_memory_leaves_the_cpu_device_usable(cpu):
    @cb.elementwise
    def doubled(x):
        return x + x

    with cb.device("cpu", memory_limit=5 * MIB):
        fast, x = cb.jit(doubled), block(MIB + 1)
        hog = fast(x), block(2 * MIB)  # so the next result needs new memory
        with pytest.raises(cb.OutOfMemoryError):
            fast(x).numpy()
        del hog
        assert (fast(x).numpy() == 2).all()


def test_the_reserve_follows_the_peak_when_shapes_vary(cpu, rng):
    device = cb.device("cpu", tasks_max=5)
    live, peak = [], 0
    for size in (2 ** rng.uniform(12, 24, 400)).astype(int).tolist():
        live = live[-rng.integers(4, 30) :]
        live.append((size, device._queue.allocate(size)))
        peak = max(peak, sum(size for size, _ in live))
        assert device.memory_usage().reserved <= max(1.3 * peak, peak + 4 * MIB)
    assert peak > 32 * MIB


def test_a_dropped_kernel_takes_its_pipeline_with_it(kind):
    def launch_new(number):
        @cb.kernel
        def put(out: Array[i32]) -> None:
            out[0] = number

        put.forall(1)(out := cb.tensor([0], device=kind))
        queue.submit()
        queue.driver.wait()  # but nothing is read, so its report is still awaited
        results.append(out)
        (program,) = put._definition.programs.values()
        return [weakref.ref(each) for each in (put, program, program.shader)]

    queue, results = cb.device(kind)._queue, []
    dropped = [*launch_new(1), *launch_new(2)]
    gc.collect()
    assert [each() for each in dropped] == [None] * 6
    assert [out.item() for out in results] == [1, 2]
