"""What to install where a kind of device is missing."""

from __future__ import annotations

import sys

from cubepy.extras import how_to_install

_DRIVERS = {
    "win32": "Install your GPU's driver from NVIDIA, AMD or Intel, which holds Vulkan",
    "darwin": 'On a Mac the GPU is reached through "wgpu", and "vulkan" needs `brew install molten-vk vulkan-loader`',
}
_ON_LINUX = (
    "Install your GPU's driver with its Vulkan loader (Debian and Ubuntu: libvulkan1 and mesa-vulkan-drivers, which "
    "also holds a software driver; Fedora: vulkan-loader and mesa-vulkan-drivers; NVIDIA in a container: "
    "NVIDIA_DRIVER_CAPABILITIES=all, libegl1 and libxext6)"
)


def how_to_get(kind: str) -> str:
    if kind == "metal":
        return f'A Mac needs the `metal` extra: {how_to_install("metal")}. Elsewhere use "vulkan", "wgpu" or "cpu".'
    return f'{_DRIVERS.get(sys.platform, _ON_LINUX)}. Or use cb.device("cpu").'
