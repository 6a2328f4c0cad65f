"""The devices that the suite runs on, and the outside checkers that watch them."""

import contextlib
import functools
import json
import linecache
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cubepy as cb
from cubepy.dsl.target import FEATURES
from cubepy.runtime.device import Device, _queues
from tests import browser_rig, metal_rig
from tests.browser_rig.driver import find_chromium

ROOT = Path(__file__).resolve().parents[1]

# In CI, whatever is missing is a failure.
STRICT = os.environ.get("CI", "").lower() in ("true", "1")

DEVICES = (
    "cpu",
    "vulkan",
    "vulkan-bare",
    "vulkan-swiftshader",
    "wgpu",
    "wgpu-opengl",
    "chromium",
    "metal",
    "metal-fast-math",
)
GPU_DEVICES = DEVICES[1:]
# `cpu` runs tensor ops in NumPy; `cpu-audit` runs their kernels, and reports strays and races.
LIBRARY_DEVICES = (*(name.replace("-bare", "-portable") for name in DEVICES), "cpu-audit")
FOR_REAL_MODELS = ("cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "wgpu")))

# Without these a driver has no f16, float atomics, fragments or float controls.
OPTIONAL_EXTENSIONS = frozenset(
    {
        "VK_KHR_shader_float16_int8",
        "VK_EXT_shader_atomic_float",
        "VK_KHR_cooperative_matrix",
        "VK_KHR_shader_float_controls",
        "VK_EXT_subgroup_size_control",
    }
)

GET_DRIVER = "install your GPU's Vulkan driver, or the software one (Debian and Ubuntu: mesa-vulkan-drivers libvulkan1)"
GET_DEVICE = {
    "vulkan-swiftshader": "install a Vulkan loader, and Chromium, which holds it (Debian: libvulkan1 chromium)",
    "wgpu-opengl": "install an OpenGL driver with EGL (Debian and Ubuntu: libegl1 libgl1-mesa-dri)",
    "chromium": "put `chromium` on the PATH (Debian: chromium), and install the `test` extra for Playwright",
    **dict.fromkeys(("metal", "metal-fast-math"), "install clang 14 or later on Linux, or the `metal` extra on macOS"),
}
GET_TOOLS = "run .ci/run, which installs it from conda-forge"


def lacking(what, how):
    """Skip for want of `what`, in words that the summary collects."""
    message = f"not tested: {what}. To get it, {how}."
    pytest.fail(message, pytrace=False) if STRICT else pytest.skip(message)


def windows_lacks(what):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {what}")


def link(path, target):
    """Windows keeps symbolic links for privileged users, and wine only pretends to make them."""
    with contextlib.suppress(*[OSError] * (sys.platform == "win32")):
        path.symlink_to(target, (path.parent / target).is_dir())
    if not path.is_symlink():
        lacking("symbolic links", "turn on Developer Mode in Windows")


def swiftshader_manifest():
    chromium = find_chromium()
    folders = [Path(chromium).resolve().parent] if chromium else []
    manifests = (folder / "vk_swiftshader_icd.json" for folder in (*folders, Path("/usr/lib/chromium")))
    return next(filter(Path.exists, manifests), None)


def lacking_old_driver():
    lacking("a driver that cuts loops short", "run .ci/run on Debian 12")


def old_driver_manifest(folder):
    """Of Debian 12's lavapipe, which `.ci/run` unpacks."""
    open_device("vulkan")  # the old driver needs a loader too
    library = next((ROOT / ".drivers/debian").rglob("libvulkan_lvp.so"), None) or lacking_old_driver()
    driver = {"library_path": str(library), "api_version": "1.1.0"}
    (manifest := folder / "icd.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    return manifest


def _open_vulkan(name):
    from cubepy.backends.vulkan import driver, physical

    with pytest.MonkeyPatch.context() as patch:
        if name == "vulkan-swiftshader":
            # An instance of its own, so that `vulkan` and `wgpu` never pick this driver.
            manifest = swiftshader_manifest()
            if manifest is None:
                raise cb.DeviceError("SwiftShader is not installed")
            for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
                patch.setenv(variable, str(manifest))
            patch.setattr(physical, "instance", functools.cache(physical.instance.__wrapped__))
            (adapter,) = physical.adapters(None)
            label, chosen = adapter.name, physical.PhysicalDevice(adapter.handle)
        else:
            full = cb.device("vulkan")
            label = f"{full.name}, bare"
            chosen = physical.PhysicalDevice(full._queue.driver._physical.handle, hidden=OPTIONAL_EXTENSIONS)
        return Device._open("vulkan", label, driver.VulkanDriver(chosen))


def _create(name):
    if name == "cpu-audit":
        device = cb.device("cpu", debug=True, tasks_max=1)
        device._queue.runs_numpy = False
        return device
    if name == "vulkan-portable":
        return cb.device("vulkan", profile="portable")
    if name.startswith("vulkan-"):
        return _open_vulkan(name)
    if name == "wgpu-opengl":
        return cb.device("wgpu", graphics_api="opengl")
    if name == "chromium":
        return browser_rig.open_device()
    if name == "metal-fast-math":
        return metal_rig.open_with_fast_math()
    if name == "metal" and sys.platform != "darwin":
        return metal_rig.open_device()
    return cb.device(name)


@functools.cache
def _open(name):
    """The device, or why there is none."""
    try:
        return _create(name)
    except cb.DeviceError as error:
        return str(error)


def open_device(name):
    opened = _open(name)
    if isinstance(opened, str):
        lacking(f"the {name} device{f' ({opened})' if STRICT else ''}", GET_DEVICE.get(name, GET_DRIVER))
    return opened


def release_idle_memory():
    for queue in _queues():
        with queue.lock:
            if queue._failure is None:
                queue.pool.release_idle()


def without_programs(device):
    """A new device on the same driver, on which every kernel is compiled again."""
    return Device._open(device.kind, device.name, device._queue.driver)


def needing(device, *features):
    """A context whose launches must work, or be refused by name if the device lacks one of `features`."""
    missing = [FEATURES[feature] for feature in features if feature not in device.features]
    return pytest.raises(cb.DeviceError, match="|".join(missing)) if missing else contextlib.nullcontext()


def needs(*features):
    """`needing`, around a whole test that takes the `device` fixture."""

    def decorate(test):
        @functools.wraps(test)
        def guarded(**fixtures):
            with needing(fixtures["device"], *features):
                test(**fixtures)

        return guarded

    return decorate


def features_for(dtype):
    return () if dtype.size < 8 else ("f64",) if dtype.is_float else ("i64",)


def place_of(function, text):
    """`file.py:12`, for the first line that holds `text` from the start of a kernel or helper."""
    code = function.__wrapped__.__code__
    lines = enumerate(linecache.getlines(code.co_filename), 1)
    number = next(n for n, line in lines if n >= code.co_firstlineno and text in line)
    return f"{os.path.basename(code.co_filename)}:{number}"


def khronos_headers(wanted):
    """The include folder that holds `wanted`: the one installed with `spirv-val`, the SDK's or the system's."""
    tool = shutil.which("spirv-val")
    for prefix in (*([Path(tool).parents[1]] if tool else []), Path(os.environ.get("VULKAN_SDK", "/usr"))):
        if (prefix / "include" / wanted).exists():
            return prefix / "include"
    lacking(f"what needs Khronos's {Path(wanted).name}", GET_TOOLS)


def run_python(*arguments, timeout=None, **environment):
    """A fresh interpreter that imports this checkout. A variable given as None is unset."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True, timeout=timeout
    )


def spirv_problems(code):
    """What `spirv-val` objects to, or None if it is not installed."""
    if shutil.which("spirv-val") is None:
        return None
    result = subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=code, capture_output=True)
    return (result.stderr + result.stdout).decode() if result.returncode else ""


def _is_between_reports(error):
    race = re.search(r"vkCmdDispatch .* VkBuffer (\w+), which was previously written by another vkCmdDispatch", error)
    reports = (queue.reports._allocation for queue in _queues())
    return race and int(race[1], 16) in {report.slab.buffer for report in reports if hasattr(report, "slab")}


def validation_errors(output, through_wgpu=False):
    """The validation layer's errors within `output`."""
    errors = output.split("Validation Error: ")[1:]
    # The layer does not see fragment loads and stores as accesses, and takes a buffer that has no
    # others for an image whose layout changes. There are no images here.
    errors = [error for error in errors if "but layout transition does" not in error]
    # Launches share the report buffer with no barrier: each claims its words with an atomic.
    errors = [error for error in errors if not _is_between_reports(error)]
    # wgpu's own translation of any WGSL with workgroup or local arrays gives them a stride.
    return [error for error in errors if not (through_wgpu and "VUID-StandaloneSpirv-None-10684" in error)]
