"""Limits that the specification lets a driver set lower than any at hand does, and where its loader may be."""

from types import SimpleNamespace

import numpy as np
import pytest

import cubepy as cb
from cubepy.backends.vulkan import driver, loader, physical
from cubepy.runtime.device import Device
from tests import rigs
from tests.backends import poor_loader, samples


@pytest.fixture
def reporting(vulkan, monkeypatch):
    """Makes a physical device that reports other values of the named properties."""
    real = physical.PhysicalDevice._properties

    def make(**values):
        def properties(self, name):
            found = real(self, name)
            owner = found.properties.limits if name == "Properties2" else found
            for field in filter(lambda field: hasattr(owner, field), values):
                setattr(owner, field, values[field])
            return found

        monkeypatch.setattr(physical.PhysicalDevice, "_properties", properties)
        return physical.PhysicalDevice(vulkan._queue.driver._physical.handle)

    return make


def opened(chosen):
    return Device._open("vulkan", "limited", driver.VulkanDriver(chosen))


def test_a_layout_may_hold_fewer_buffers_than_a_stage(reporting):
    assert reporting(maxDescriptorSetStorageBuffers=3).limits.max_buffers == 3


def test_a_buffer_may_be_smaller_than_a_binding(reporting):
    limited = reporting(maxBufferSize=1 << 20)
    assert (limited.limits.max_array_bytes == 1 << 20) == ("VK_KHR_maintenance4" in limited.extensions)


def test_the_number_of_allocations_is_never_passed(reporting):
    with opened(reporting(maxMemoryAllocationCount=4)):  # two of which are for staging
        held = [cb.tensor(np.full(1 << 20, k, np.uint8)) for k in range(2)]
        with pytest.raises(cb.OutOfMemoryError, match="allows only 4 blocks"):
            cb.tensor(np.ones(2 << 20, np.uint8))
        del held[0]
        assert cb.tensor(np.ones(2 << 20, np.uint8)).numpy().all() and held[0].numpy().all()


def test_planes_are_full_even_where_their_size_cannot_be_chosen(reporting, monkeypatch):
    device, stages = opened(limited := reporting(requiredSubgroupSizeStages=0)), []
    pipelines = device._queue.driver._pipelines
    real = pipelines._stage
    monkeypatch.setattr(pipelines, "_stage", lambda *given: stages.append(real(*given)) or stages[-1])
    launch, _, operation = samples.SAMPLES["plane sum"]
    with device:
        launch(x := np.ones(32, np.int32), operation)
    size = device.limits.plane_size
    assert (x == min(size, 32)).all()
    assert [(bool(stage.pNext), bool(stage.flags)) for stage in stages] == [
        (False, limited.fills_planes and size <= 32)
    ]


def test_fragments_need_planes_that_can_be_made_full(vulkan):
    hidden = frozenset({"VK_EXT_subgroup_size_control"})
    limited = physical.PhysicalDevice(vulkan._queue.driver._physical.handle, hidden)
    assert set(limited.target.features) == set(vulkan.features) - {"fragments", "bf16_fragments"}
    assert limited.limits.fragments == ()


@pytest.mark.parametrize(
    ("platform", "wanted"),
    [
        ("win32", ["vulkan-1.dll"]),
        ("linux", ["libvulkan.so.1"]),
        ("android", ["libvulkan.so"]),
        ("darwin", ["/sdk/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib", "libMoltenVK.dylib"]),
    ],
)
def test_the_loaders_names_in_order(platform, wanted, monkeypatch):
    monkeypatch.setenv("VULKAN_SDK", "/sdk")
    assert [name for name in loader.loader_names(platform) if name in wanted] == wanted


@pytest.mark.parametrize(
    ("platform", "given", "wanted"), [("darwin", None, "0"), ("darwin", "2", "2"), ("linux", None, None)]
)
def test_moltenvk_is_loaded_without_fast_math(platform, given, wanted, monkeypatch):
    name = "MVK_CONFIG_FAST_MATH_ENABLED"
    environment = {name: given} if given else {}
    monkeypatch.setattr(loader, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(loader, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(loader, "ffi", SimpleNamespace(dlopen=lambda _: environment.get(name)))
    assert loader._loader.__wrapped__() == wanted


def test_a_portability_driver_is_found_and_opened_as_one():
    script = (
        "import cubepy as cb; x = cb.arange(3, device='vulkan') * 2; print(x.tolist(), x.device.limits.max_buffers)"
    )
    done = rigs.run_python("-c", script, **poor_loader.environment(maxPerStageDescriptorStorageBuffers=31))
    assert done.stdout == "[0, 2, 4] 29\n", done.stderr


GIB_OF_WEIGHTS = """
import numpy as np, cubepy as cb
with cb.device("vulkan"):
    x = np.random.default_rng(0).standard_normal((1, 4096), np.float32)
    weight = np.random.default_rng(1).standard_normal((4096, 4096), np.float32) / 64
    layers = [cb.tensor(weight) for _ in range(16)]
    y, x = cb.tensor(x), x.astype(np.float64)
    for layer in layers:
        y, x = cb.tanh(y @ layer), np.tanh(x @ weight)
    print(np.abs(y.numpy() - x).max() < 1e-4)
"""


@pytest.mark.slow
def test_a_model_of_1_gib_runs_where_256_mib_are_local(tmp_path):
    variables = poor_loader.environment(deviceType=1, localHeapSize=256 << 20, eventLog=(log := tmp_path / "log"))
    done = rigs.run_python("-c", GIB_OF_WEIGHTS, **variables)
    assert done.stdout == "True\n", done.stderr
    assert 192 << 20 <= sum(poor_loader.events(log, "local")) <= 256 << 20
    assert sum(poor_loader.events(log, "host")) >= 768 << 20


@pytest.mark.parametrize(("kind", "outcome"), [(1, "True"), (2, "VK_ERROR_OUT_OF_DEVICE_MEMORY")])
def test_a_heap_that_refuses_is_passed_over_but_not_on_a_card(kind, outcome):
    script = (
        "import numpy as np, cubepy as cb; print(cb.tensor(np.ones(16 << 20, 'u1'), device='vulkan').numpy().all())"
    )
    variables = poor_loader.environment(deviceType=kind, localHeapSize=256 << 20, localRoom=8 << 20)
    done = rigs.run_python("-c", script, **variables)
    assert outcome in done.stdout + done.stderr


@pytest.mark.parametrize(("twin", "place"), [(23, 1), (2, 1), (3, 0)], ids=["Dozen", "AMDVLK", "RADV"])
def test_the_better_driver_comes_first_and_a_queue_without_graphics_is_taken(twin, place, tmp_path):
    script = (
        "import cubepy as cb; from cubepy.runtime.device import adapters_of\n"
        "print([(k, a.pci_address) for k, a in enumerate(adapters_of('vulkan')) if a.name == 'twin'])\n"
        f"print(cb.tensor([1, 2], device='vulkan:{1 - place}').tolist())"
    )
    variables = poor_loader.environment(twinDriver=twin, computeFamily=1, eventLog=tmp_path / "log")
    done = rigs.run_python("-c", script, **variables)
    assert done.stdout == f"[({place}, (1, 59, 2, 3))]\n[1, 2]\n", done.stderr
    assert set(poor_loader.events(tmp_path / "log", "family")) == {1}
