"""Choosing devices, and their options."""

import pytest

import cubepy as cb
from cubepy import Array, i32
from cubepy.backends.driver import DISCRETE, Adapter
from cubepy.runtime import device as devices
from tests import rigs
from tests.runtime.processes import run_python

NO_DRIVER = {"VK_ICD_FILENAMES": "none.json", "VK_DRIVER_FILES": "none.json"}


@pytest.fixture(params=["cpu", "vulkan", "wgpu"])
def kind(request):
    return rigs.open_device(request.param).kind


@cb.kernel
def count(x: Array[i32]) -> None:
    x[cb.index()] += 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vulcan", {}, "there is no device 'vulcan'.*Did you mean \"vulkan\""),
        ("cuda", {}, "there is no device 'cuda'. The kinds are vulkan, wgpu"),
        ("cpu:one", {}, "there is no device 'cpu:one'"),
        ("cpu:7", {}, "there is no device 'cpu:7': \"cpu:0\" is"),
        (0, {}, "a device is named by a string"),
        ("cpu", {"tasks_max": 0}, "tasks_max must be a positive integer, not 0"),
        ("cpu", {"memory_limit": "1GB"}, "memory_limit must be a positive integer, not '1GB'"),
        ("cpu", {"graphics_api": "vulkan"}, 'graphics_api is an option of the "wgpu" device'),
        ("wgpu", {"graphics_api": "glide"}, "^there is no graphics API 'glide'.*opengl.$"),
        ("wgpu", {"graphics_api": ["metal"]}, "there is no graphics API"),
    ],
)
def test_a_wrong_name_or_option_is_named(name, options, message):
    with pytest.raises(cb.DeviceError, match=message):
        cb.device(name, **options)


def test_the_same_arguments_give_the_same_object(kind):
    assert cb.device(kind) is cb.device(f"{kind}:0") is not cb.device(kind, tasks_max=3)
    assert cb.device(kind) in cb.devices()


def test_with_nests(vulkan):
    with cb.device("cpu"):
        assert cb.ones(1).device.kind == "cpu"
    assert cb.ones(1).device is vulkan


def test_importing_loads_no_driver(tmp_path):
    source = "import sys, cubepy; print([name for name in ('wgpu', 'cffi', 'rich') if name in sys.modules])"
    assert run_python(tmp_path, source) == "[]\n"


def test_the_default_is_never_a_software_driver(tmp_path):
    assert "llvmpipe" not in run_python(tmp_path, "import cubepy as cb; print(cb.device().name)")


def test_a_missing_device_is_an_error_and_not_a_fallback(tmp_path):
    source = """
import cubepy as cb
print({device.kind for device in cb.devices()} & {"cpu", "vulkan"})
try:
    cb.ones(1)
except cb.DeviceError as error:
    print(error)
"""
    output = run_python(tmp_path, source, CUBEPY_DEVICE="vulkan", **NO_DRIVER)
    assert output.startswith("{'cpu'}\nCUBEPY_DEVICE is 'vulkan', but there is no")
    assert "Install your GPU's driver" in output


def test_tasks_max_launches_are_submitted_together(kind, monkeypatch):
    device = cb.device(kind, tasks_max=3)
    x, driver, submits = cb.zeros(1, i32, device=device), device._queue.driver, []
    device.sync()
    monkeypatch.setattr(driver, "submit", lambda submit=driver.submit: (submits.append(launch), submit()))
    for launch in range(1, 11):  # noqa: B007 - read above
        count.forall(1)(x)
    assert submits == [3, 6, 9]
    assert x.item() == 10


def test_a_gpu_that_cannot_be_opened_is_not_passed_over_in_silence(vulkan, monkeypatch):
    def refuse(adapter, debug):
        raise cb.DeviceError("it is busy")

    monkeypatch.setattr(devices, "_adapters", {("vulkan", None): [Adapter("Busy", DISCRETE)], ("wgpu", None): []})
    monkeypatch.setattr("cubepy.backends.vulkan.open_driver", refuse)
    with pytest.warns(UserWarning, match="cannot open the GPU 'vulkan:0'.*it is busy"):
        assert devices._choose_default().kind == "cpu"
