"""The `metal` driver, against the stand-in for Metal's objects."""

import atexit
import importlib
import sys

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from cubepy.backends.metal import driver
from tests import metal_rig
from tests.backends import samples
from tests.dsl import test_fragments
from tests.kernels import test_matmul
from tests.kernels.forcing import slow
from tests.metal_rig import framework
from tests.metal_rig.framework import ENUMS, MTLCommandBuffer, MTLComputePipelineState, MTLDevice, NSError


@cb.kernel
def add(a: Array[f32], b: Array[f32], out: Array[f32]):
    out[cb.index()] = a[cb.index()] + b[cb.index()]


@cb.kernel
def increment(x: Array[f32]):
    x[cb.index()] += 1


@pytest.fixture
def metal():
    with metal_rig.open_device() as device:
        yield device


@pytest.fixture
def nothing_found_yet(monkeypatch):
    devices = importlib.import_module("cubepy.runtime.device")
    monkeypatch.setattr(
        devices, "_adapters", {key: found for key, found in devices._adapters.items() if key[0] != "metal"}
    )
    monkeypatch.setattr(devices, "_opened", dict(devices._opened))
    monkeypatch.setattr(devices, "_default", None)


def spy(monkeypatch, cls, selector):
    """The receivers of that message, from now on."""
    receivers, method = [], getattr(cls, selector)
    monkeypatch.setattr(cls, selector, lambda self, *values: receivers.append(self) or method(self, *values))
    return receivers


def test_it_opens_by_name_only_and_discrete_gpus_come_first(nothing_found_yet):
    with framework.installed(MTLDevice("built in"), MTLDevice("card", unified=False)):
        assert [cb.device(name).name for name in ("metal", "metal:1")] == ["card", "built in"]
        assert "metal" not in {device.kind for device in (cb.device(), *cb.devices())}
        assert (cb.ones(3, device="metal") * 2).numpy().tolist() == [2, 2, 2]


def test_each_reason_for_its_absence_is_named(nothing_found_yet, monkeypatch):
    with pytest.raises(cb.DeviceError, match="no metal device: Metal needs macOS, and this is Linux"):
        cb.device("metal")
    with framework.installed(), pytest.raises(cb.DeviceError, match="Metal lists no GPU"):
        cb.device("metal")
    with monkeypatch.context() as patch, pytest.raises(cb.DeviceError, match=r"not installed.* the `metal` extra"):
        patch.setattr(sys, "platform", "darwin")
        cb.device("metal")


@pytest.mark.parametrize(
    ("families", "features", "plane_size"),
    [
        (("Apple3", "Apple7", "Metal3"), {"f16", "i64", "planes", "fragments", "float_atomics"}, 32),
        (("Metal3",), {"f16", "i64", "planes", "float_atomics"}, None),
        (("Apple3",), {"f16", "i64"}, None),
        ((), {"f16"}, None),
    ],
)
def test_features_follow_the_family_and_the_library_follows_them(families, features, plane_size, rng):
    with metal_rig.open_device(MTLDevice(families=families)) as device:
        assert (device.features, device.limits.plane_size) == (features, plane_size)
        test_matmul.require_matmul(*(test_matmul.operand(rng, (40, 40), cb.f16) for _ in range(2)))
        assert cb.tensor(np.arange(1000)).sum().item() == 499_500
        test_fragments.test_sums_in_f32_keep_what_f16_would_lose(device=device)  # or is refused by name


@pytest.mark.parametrize("number", range(len(test_matmul.FRAGMENT_SHAPES)))
@pytest.mark.parametrize("edge", ["aligned", *map(slow, ["ragged", "split-K", "whole steps"])])
def test_each_fragment_tiling(metal, rng, number, edge):
    test_matmul.test_each_fragment_tiling(metal, rng, number, *test_matmul.EDGES[edge])


def test_launches_share_a_command_buffer_an_encoder_and_a_pipeline(metal, monkeypatch):
    x = cb.tensor(np.zeros(5))
    metal.sync()
    commits = spy(monkeypatch, MTLCommandBuffer, "commit")
    encoders = spy(monkeypatch, MTLCommandBuffer, "computeCommandEncoder")
    bound = spy(monkeypatch, framework.MTLComputeCommandEncoder, "setComputePipelineState_")
    compiled = spy(monkeypatch, MTLDevice, "newLibraryWithSource_options_error_")
    for _ in range(200):
        increment.forall(5)(x)
    assert (x.numpy() == 200).all()
    assert len(commits) == len(encoders) == len(bound) == 4  # 64 launches to each
    assert len(compiled) == 1


def test_the_same_text_is_compiled_once(metal, monkeypatch):
    compiled = spy(monkeypatch, MTLDevice, "newLibraryWithSource_options_error_")
    x = np.zeros(1, np.float32)
    for _ in range(3):
        cb.kernel(increment.__wrapped__).forall(1)(x)
    assert x == 3 and len(compiled) == 1


def test_a_host_that_never_waits_keeps_few_command_buffers(metal):
    x, queue = cb.tensor(np.zeros(1)), metal._queue
    for _ in range(100):
        increment.forall(1)(x)
        queue.submit()
        assert len(queue.driver._queue.committed) <= driver._IN_FLIGHT
    assert x.item() == 100


@pytest.mark.parametrize("submitted", [False, True])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_write_does_not_overtake_queued_work(metal, monkeypatch, submitted, has_room):
    gpu = metal._queue.driver
    first, second = gpu.allocate(256), gpu.allocate(256)
    gpu.write(first, np.full(7, 1, np.uint8))
    gpu.copy(first, second, 7)
    if submitted:
        gpu.submit()
    if not has_room:
        monkeypatch.setattr(MTLDevice, "newBufferWithLength_options_", lambda *_: None)
    gpu.write(first, np.full(7, 2, np.uint8))
    found = np.zeros((2, 7), np.uint8)
    gpu.read([(first, found[0]), (second, found[1])])
    assert found.tolist() == [[2] * 7, [1] * 7]


def test_an_idle_buffer_is_written_in_place(metal, monkeypatch):
    commands = spy(monkeypatch, framework.MTLCommandQueue, "commandBuffer")
    assert cb.tensor([1, 2, 3]).numpy().tolist() == [1, 2, 3]
    assert not commands


def test_one_array_in_several_arguments_is_copied_only_if_it_is_written(metal, monkeypatch):
    x, out = cb.tensor([1.0, 2.0]), cb.zeros(2)
    copies = spy(monkeypatch, driver.MetalDriver, "copy")
    add.forall(2)(x, x, out)
    assert out.numpy().tolist() == [2, 4] and not copies
    add.forall(2)(out, out, out)
    assert out.numpy().tolist() == [4, 8]


def test_empty_arrays_are_never_aliased(metal):
    @cb.kernel
    def fill(a: Array[f32], b: Array[f32], out: Array[f32]):
        for k in range(len(a)):
            a[k] = b[k] = 1
        out[0] = 5

    out = cb.zeros(1)
    fill.forall(1)(cb.zeros(0), cb.zeros(0), out)
    assert out.item() == 5


def test_no_encoder_is_left_open_at_exit(monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, "register", at_exit.append)
    with metal_rig.open_device() as device:
        increment.forall(1)(cb.tensor([0.0]))
    commands = device._queue.driver._commands
    assert commands.is_encoding
    for action in at_exit:
        action()
    assert not commands.is_encoding


def test_it_keeps_to_the_budget_and_gives_up_idle_buffers_first(metal, monkeypatch):
    metal._queue.pool.release_idle()
    budget = metal._queue.driver._device.currentAllocatedSize() + (5 << 20)
    monkeypatch.setattr(MTLDevice, "recommendedMaxWorkingSetSize", lambda _: budget)
    held = cb.tensor(np.ones(3 << 20, np.uint8))
    with pytest.raises(cb.OutOfMemoryError, match=f"budget for this GPU is {budget:,}"):
        cb.tensor(np.ones(4 << 20, np.uint8))
    del held
    assert cb.tensor(np.ones(4 << 20, np.uint8)).numpy().all()


def test_a_refused_buffer_is_out_of_memory_and_the_device_lives(metal, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(cb.DeviceError, match="Metal refused a buffer") as caught:
        patch.setattr(MTLDevice, "newBufferWithLength_options_", lambda *_: None)
        cb.tensor(np.zeros(1000))
    assert isinstance(caught.value, MemoryError)
    assert cb.ones(4).sum().item() == 4


@pytest.mark.parametrize(
    ("cls", "selector", "answer", "message"),
    [
        (MTLDevice, "newLibraryWithSource_options_error_", (None, NSError("no")), "compile kernel `across_plane`: no"),
        (framework.MTLLibrary, "newFunctionWithName_", None, "compile kernel `across_plane`"),
        (MTLDevice, "newComputePipelineStateWithFunction_error_", (None, None), "pipeline for .*: it gave no reason"),
        (MTLComputePipelineState, "maxTotalThreadsPerThreadgroup", 16, "16 units per cube, not 32"),
        (MTLComputePipelineState, "threadExecutionWidth", 16, "planes that are not 32 wide"),
    ],
)
def test_a_refused_kernel_is_named_and_the_device_lives(metal, monkeypatch, cls, selector, answer, message):
    launch, _, operation = samples.SAMPLES["plane sum"]
    x = np.ones(32, np.int32)
    with monkeypatch.context() as patch, pytest.raises(cb.DeviceError, match=message):
        patch.setattr(cls, selector, lambda *_: answer)
        launch(x, operation)
    launch(x, operation)
    assert (x == 32).all()


@pytest.mark.parametrize("code", ["OutOfMemory", "PageFault"])
def test_a_failed_command_buffer_raises_and_nothing_stale_is_read(metal, monkeypatch, code):
    x = cb.tensor([0.0])
    with monkeypatch.context() as patch, pytest.raises(cb.DeviceError, match="Metal failed: it broke") as caught:
        patch.setattr(
            MTLCommandBuffer, "execute", lambda self: self.fail("it broke", ENUMS[f"MTLCommandBufferError{code}"])
        )
        increment.forall(1)(x)
        x.numpy()
    assert isinstance(caught.value, MemoryError) == (code == "OutOfMemory")
    with pytest.raises(cb.DeviceError, match="queued work was lost"):
        x.numpy()


def test_a_missing_queue_or_command_buffer_is_an_error(metal, monkeypatch):
    monkeypatch.setattr(framework.MTLCommandQueue, "commandBuffer", lambda _: None)
    with pytest.raises(cb.DeviceError, match="could not start a command buffer"):
        increment.forall(1)(np.zeros(1, np.float32))
    monkeypatch.setattr(MTLDevice, "newCommandQueue", lambda _: None)
    with pytest.raises(cb.DeviceError, match="could not make a command queue"):
        metal_rig.open_device()
