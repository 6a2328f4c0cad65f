"""The rig's GPUs, and how to start a program that has one of them as its only Vulkan device."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DRIVERS = ROOT / ".drivers"


class Gpu(NamedTuple):
    driver: str  # as Mesa names its manifest
    settings: dict[str, str]

    @property
    def is_emulated(self):
        """Debian builds Mali's driver only for arm64."""
        return self.driver == "panfrost"


def _intel(pci_id, execution_units, is_discrete):
    settings = {"RIG_PCI_ID": pci_id, "RIG_EXECUTION_UNITS": execution_units, "RIG_DISCRETE": int(is_discrete)}
    return Gpu("intel", {name: str(value) for name, value in settings.items()})


GPUS = {
    "rdna2": Gpu("radeon", {"AMDGPU_GPU_ID": "navi21"}),
    "rdna3": Gpu("radeon", {"AMDGPU_GPU_ID": "navi31"}),
    "rdna4": Gpu("radeon", {"AMDGPU_GPU_ID": "gfx1201"}),
    "xe-lp": _intel(0x9A49, 16, is_discrete=False),
    "arc": _intel(0x56A0, 16, is_discrete=True),
    "xe2": _intel(0xE20B, 8, is_discrete=True),
    "adreno660": Gpu("freedreno", {"FD_GPU_ID": "660"}),
    "adreno740": Gpu("freedreno", {"FD_GPU_ID": "740"}),
    "m1": Gpu("asahi", {"AGX_MESA_DEBUG": "shaders"}),  # which prints the listing that it does not hand out
    "mali": Gpu("panfrost", {"PAN_GPU_ID": "a867"}),  # G610
}


def _installed(name):
    if not (folder := DRIVERS / f"vendors-{name}/usr").is_dir():
        raise SystemExit(f"{folder.parent} is missing. Run .ci/run on Debian for x86-64, which unpacks it.")
    return folder


def _shim(gpu, libraries, scratch):
    if gpu.driver != "intel":
        return libraries / f"lib{'amdgpu' if gpu.driver == 'radeon' else gpu.driver}_noop_drm_shim.so"
    headers, shim = _installed("amd64") / "include", scratch / "i915.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-idirafter{headers}", f"-I{headers}/libdrm"]
    subprocess.run(["clang", *flags, Path(__file__).with_name("i915.c"), "-o", shim], check=True)
    return shim


def command_on(name, scratch, program=None):
    """What starts Python or `program`, and its environment. The drivers need a newer C library, and its loader."""
    gpu = GPUS[name]
    prefix = _installed("arm64" if gpu.is_emulated else "amd64")
    libraries = prefix / f"lib/{'aarch64' if gpu.is_emulated else 'x86_64'}-linux-gnu"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("VK_", "LD_", "CUBEPY_"))}
    environment = inherited | gpu.settings
    environment |= {
        "VK_DRIVER_FILES": f"{prefix}/share/vulkan/icd.d/{gpu.driver}_icd.json",
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "MESA_SHADER_CACHE_DISABLE": "true",
        "CUBEPY_CACHE_DIR": str(scratch),
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
    }
    paths = f"{libraries}:{libraries}/blas:{libraries}/lapack"
    options = ["--library-path", paths, "--preload", _shim(gpu, libraries, scratch)]
    if not gpu.is_emulated:
        return [libraries / "ld-linux-x86-64.so.2", *options, program or sys.executable], environment
    environment |= {"PYTHONHOME": str(prefix), "PYTHONPATH": f"{ROOT}:{prefix}/lib/python3/dist-packages"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile NumPy again, under qemu
    qemu = [_installed("qemu") / "bin/qemu-aarch64", "-cpu", "cortex-a76"]
    return [*qemu, libraries / "ld-linux-aarch64.so.1", *options, program or prefix / "bin/python3"], environment
