"""A driver fails at each place where it can. The caller hears of it, and never reads a wrong value."""

import contextlib
import os
import sys

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from cubepy.runtime import pool
from cubepy.runtime.device import Device
from tests import metal_rig, rigs

STAGING_BYTES = 4096  # so that small arrays take the paths of large ones
VALUES = np.arange(1500, dtype=np.float32)
RUNTIME = os.path.dirname(pool.__file__)

VULKAN_CALLS = """CreateBuffer AllocateMemory BindBufferMemory MapMemory CreateShaderModule CreatePipelineCache
CreateComputePipelines GetPipelineCacheData CreateDescriptorSetLayout CreatePipelineLayout CreateDescriptorPool
CreateDescriptorUpdateTemplate AllocateDescriptorSets CreateCommandPool AllocateCommandBuffers ResetCommandPool
BeginCommandBuffer EndCommandBuffer CreateFence ResetFences QueueSubmit WaitForFences GetFenceStatus"""
LOSING_CALLS = "QueueSubmit WaitForFences GetFenceStatus"
WGPU_CALLS = """DeviceCreateBuffer DeviceCreateShaderModuleTrusted DeviceCreateComputePipeline DeviceCreateBindGroup
DeviceCreateCommandEncoder CommandEncoderFinish QueueWriteBuffer QueueSubmit BufferMapAsync"""


@cb.kernel
def bump(x: Array[f32]) -> None:
    x[cb.index()] += 1


class Saboteur:
    """Notes the places from which calls come, and fails once at the chosen one."""

    def __init__(self, patch):
        self.patch, self.places = patch, {}
        self.chosen = self.struck = None
        self.is_watching = False

    def watch(self, owner, name, failure):
        real = getattr(owner, name)

        def call(*arguments):
            if self.is_watching:
                place = (name, *_callers())
                self.places[place] = None
                if place == self.chosen:
                    self.chosen, self.struck = None, place
                    return failure(*arguments)
            return real(*arguments)

        self.patch.setattr(owner, name, call)


def _callers():
    """The function that makes the call, and the one of the runtime that the call would fail."""
    frame = caller = sys._getframe(2)
    while frame.f_back and not frame.f_code.co_filename.startswith(RUNTIME):
        frame = frame.f_back
    outer = frame.f_back.f_code.co_name if frame.f_code.co_name == "_guarded" else ""
    return caller.f_code.co_name, frame.f_code.co_name, outer


def raising(error):
    def fail(*arguments):
        raise error()

    return fail


def on_vulkan(saboteur, result, names):
    from cubepy.backends.vulkan import api, driver, staging

    model = rigs.open_device("vulkan-bare")._queue.driver  # which makes all the calls that any other does
    saboteur.patch.setattr(model._physical, "open", lambda: model._device)
    for module in (driver, staging):
        saboteur.patch.setattr(module, "STAGING_BYTES", STAGING_BYTES)
    for name in names.split():
        saboteur.watch(model._device, name, lambda *_, name=name: api.check(getattr(api.VK, result), f"vk{name}"))
    return lambda: driver.VulkanDriver(model._physical)


def on_wgpu(saboteur):
    gpu = rigs.open_device("wgpu")._queue.driver._device
    import wgpu

    from cubepy.backends.wgpu import driver, native

    saboteur.patch.setattr(driver, "_STAGING_BYTES", STAGING_BYTES)
    saboteur.patch.setattr(driver, "_STAGED_UPLOAD", STAGING_BYTES)
    for name in WGPU_CALLS.split():
        saboteur.watch(native._checked, f"wgpu{name}", raising(lambda: wgpu.GPUOutOfMemoryError("injected")))
    return lambda: driver.WgpuDriver(gpu)


def on_metal(saboteur):
    if sys.platform == "darwin":
        pytest.skip("Metal's own objects cannot be made to fail")
    rigs.open_device("metal")
    framework = metal_rig.framework
    saboteur.watch(framework.MTLDevice, "newBufferWithLength_options_", lambda *_: None)
    saboteur.watch(framework.MTLDevice, "newComputePipelineStateWithFunction_error_", lambda *_: (None, None))
    saboteur.watch(framework.MTLCommandQueue, "commandBuffer", lambda *_: None)
    saboteur.watch(framework.MTLCommandBuffer, "execute", lambda commands: commands.fail("injected", 1))
    return lambda: metal_rig.open_device()._queue.driver


def on_cpu(saboteur):
    from cubepy.backends.cpu.driver import CpuDriver

    saboteur.watch(CpuDriver, "allocate", raising(lambda: cb.OutOfMemoryError("injected")))
    return lambda: CpuDriver(debug=False)


class Program:
    """One that carries on after errors, and counts only the launches that were accepted."""

    def __init__(self):
        self.errors, self.right = [], 0
        self.counter, self.count = None, 0
        self.fast = cb.jit(self.bumped)

    @staticmethod
    def bumped(x):
        bump.forall(x.size)(y := x.copy())
        return y

    @contextlib.contextmanager
    def step(self):
        try:
            yield
        except cb.DeviceError as error:
            self.errors.append(error)

    def require(self, tensor, expected):
        np.testing.assert_array_equal(tensor.numpy(), expected)
        self.right += 1

    def run(self):
        with self.step():
            self.counter = cb.tensor(VALUES) if self.counter is None else self.counter
        for size in (1, 9, 17) if self.counter is not None else ():
            with self.step():
                bump.forall(VALUES.size)(self.counter)
                self.count += 1
            with self.step():
                cb.device()._queue.allocate(size << 10)  # with work queued, the pool has to make room
        for k in range(3):  # a replay is recorded in its second run, and ready in its third
            with self.step():
                self.require(self.fast(VALUES[k : k + 4]), VALUES[k : k + 4] + 1)
        if self.counter is not None:
            with self.step():
                self.require(self.counter, VALUES + self.count)


def run_twice(make_driver, saboteur):
    """The errors while the saboteur watched, and those of a second run."""
    with Device._open("test", "faulty", make_driver(), 4, 32 << 10, False) as device:
        program, saboteur.is_watching = Program(), True
        program.run()
        saboteur.is_watching, first, program.errors = False, program.errors, []
        program.run()
        with program.step():
            device.sync()
    assert program.errors or program.right >= 4
    return first, program.errors


SETUPS = {
    "memory": ("vulkan-bare", lambda saboteur: on_vulkan(saboteur, "ERROR_OUT_OF_DEVICE_MEMORY", VULKAN_CALLS)),
    "loss": ("vulkan-bare", lambda saboteur: on_vulkan(saboteur, "ERROR_DEVICE_LOST", LOSING_CALLS)),
    "wgpu": ("wgpu", on_wgpu),
    "metal": ("metal", on_metal),
    "cpu": ("cpu", on_cpu),
}
ALLOCATIONS = ("AllocateMemory", "wgpuDeviceCreateBuffer", "newBufferWithLength_options_", "allocate")


@pytest.mark.parametrize(("kind", "setup"), SETUPS.values(), ids=SETUPS)
def test_a_fault_at_each_place(kind, setup, monkeypatch, request):
    saboteur = Saboteur(monkeypatch)
    make_driver = setup(saboteur)
    monkeypatch.setattr(pool.gc, "collect", lambda: 0)  # in a long run of tests it takes most of a second
    assert run_twice(make_driver, saboteur) == ([], [])
    places, strikes = list(saboteur.places), 0
    for place in places:
        saboteur.chosen, saboteur.struck = place, None
        first, later = run_twice(make_driver, saboteur)
        if saboteur.struck is None:  # whether it is reached depends on how fast the device is
            continue
        strikes += 1
        name, _, failed, _ = place
        assert all("queued work was lost" in str(error) and "Restart" in str(error) for error in later), place
        assert first or not later, place
        if name in ALLOCATIONS and failed == "_allocate":
            assert not first, f"{place} was not tried again"
        if failed == "compile":
            assert first and not later, place
        if name.endswith(("QueueSubmit", "execute")) or "loss" in request.node.name:
            assert later, place
    assert strikes > len(places) / 2


LAST_WORDS = {
    "read": lambda x, fast: x.numpy(),
    "op": lambda x, fast: (x * x).numpy(),
    "replay": lambda x, fast: cb.realize(fast(x)),
    "large upload": lambda x, fast: cb.tensor(np.ones(1 << 18, np.float32)),
}


@pytest.mark.parametrize("action", LAST_WORDS)
@pytest.mark.parametrize("kind", ["wgpu"])
def test_a_wgpu_device_that_is_really_lost(kind, action):
    gpu = rigs.open_device(kind)._queue.driver._device.adapter.request_device_sync()
    with cb.device(gpu) as device:
        x, fast = cb.tensor(np.ones(1 << 18, np.float32)), cb.jit(lambda x: x + 1)
        assert all(fast(x).numpy()[0] == 2 for _ in range(4))
        gpu.destroy()
        with pytest.raises(cb.DeviceError, match="lost"):
            LAST_WORDS[action](x, fast)
        with pytest.raises(cb.DeviceError, match="lost"):
            x.numpy(), device.sync()


def test_an_error_of_any_kind_that_drops_work_retires_the_device(vulkan, monkeypatch):
    """Such as a signal's handler may raise."""
    from cubepy.backends.vulkan import batch, driver

    with Device._open("vulkan", "own", driver.VulkanDriver(vulkan._queue.driver._physical)):
        x = cb.tensor([1.0])
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(batch.Batch, "submit", raising(TimeoutError))
            x.numpy()
        with pytest.raises(cb.DeviceError, match="queued work was lost when TimeoutError"):
            x.numpy()
