"""Ctrl-C in the middle of a driver's call loses nothing, and work that is held back is sent."""

import signal
import threading

import pytest

import cubepy as cb
from tests import rigs


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("vulkan", "EndCommandBuffer"),
        ("vulkan", "QueueSubmit"),
        ("vulkan", "BeginCommandBuffer"),
        ("vulkan", "CmdBindPipeline"),
        ("vulkan", "CmdPushConstants"),
        ("vulkan", "WaitForFences"),
        ("wgpu", "GPUCommandEncoder.begin_compute_pass"),
        ("wgpu", "GPUComputePassEncoder.set_pipeline"),
        ("wgpu", "GPUComputePassEncoder.end"),
        ("wgpu", "GPUCommandEncoder.finish"),
        ("wgpu", "GPUQueue.submit"),
    ],
)
def test_ctrl_c_just_after_a_call(kind, method, ctrl_c, monkeypatch):
    device = rigs.open_device(kind)
    owner = device._queue.driver._device
    if kind == "wgpu":
        import wgpu.backends.wgpu_native as native

        class_name, method = method.split(".")
        owner = getattr(native, class_name)
    else:  # or short work would end before the host sleeps
        monkeypatch.setattr(device._queue.driver, "_spin_seconds", 0)
    real = getattr(owner, method)

    def interrupted(*args, **keywords):
        monkeypatch.setattr(owner, method, real)
        result = real(*args, **keywords)
        signal.raise_signal(signal.SIGINT)
        return result

    x = cb.tensor([1.0, 2.0], device=device)
    assert (x * 7).tolist() == [7, 14]
    y = x * 3
    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        y.numpy()
    assert (y.tolist(), (x * 7).tolist()) == ([3, 6], [7, 14])


def test_realize_gets_its_work_submitted_even_in_a_burst(vulkan, monkeypatch):
    queue, x, submitted = vulkan._queue, cb.tensor([1.0]), threading.Event()
    (x + 1).item()
    submit = queue.driver.submit
    monkeypatch.setattr(queue.driver, "submit", lambda: (submit(), submitted.set()))
    monkeypatch.setattr(queue, "_interval", float("inf"))  # so that one always counts as just made
    cb.realize(x + 1)
    assert submitted.wait(30)


def test_work_for_an_idle_device_is_not_held_back(vulkan):
    queue, x = vulkan._queue, cb.tensor([1.0])
    (x + 1).item()
    queue.submit()  # with nothing to send, as the flush thread may
    cb.realize(x + 1)
    assert queue.driver._open is None
