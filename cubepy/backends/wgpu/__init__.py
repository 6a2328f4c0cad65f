"""The `wgpu` device: WGSL on Metal, DirectX 12, Vulkan or OpenGL, through wgpu-py."""

from cubepy.backends.wgpu.driver import open_driver
from cubepy.backends.wgpu.physical import adapters

__all__ = ["adapters", "open_driver"]
