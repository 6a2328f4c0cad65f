"""Runs MSL and the `metal` device on Linux. docs/reference/metal.md says what that proves."""

from cubepy.backends import metal
from cubepy.runtime.device import Device
from tests.metal_rig import compiler, framework


def open_device(gpu=None):
    """A new `metal` device on a stand-in GPU."""
    compiler.toolchain()
    with framework.installed(gpu or framework.MTLDevice()):
        (adapter,) = metal.adapters(None)
    return Device._open("metal", adapter.name, metal.open_driver(adapter, False))
