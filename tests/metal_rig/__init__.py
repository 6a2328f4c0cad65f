"""Runs MSL and the `metal` device on Linux. docs/reference/metal.md says what that proves."""

import dataclasses
import sys

from cubepy.backends import metal
from cubepy.runtime.device import Device
from tests.metal_rig import compiler, framework


def _stand_in(gpu):
    compiler.toolchain()
    with framework.installed(gpu or framework.MTLDevice()):
        (adapter,) = metal.adapters(None)
    return adapter


def open_device(gpu=None):
    """A new `metal` device on a stand-in GPU."""
    adapter = _stand_in(gpu)
    return Device._open("metal", adapter.name, metal.open_driver(adapter, False))


def open_with_fast_math(withstands=True):
    """A new `metal` device that compiles as wgpu does on a Mac, where it is the real one."""
    adapter = metal.adapters(None)[0] if sys.platform == "darwin" else _stand_in(None)
    driver = metal.open_driver(adapter, False)
    driver.target = dataclasses.replace(driver.target, strict_floats=False, has_fast_math=withstands)
    driver._options.setFastMathEnabled_(True)
    return Device._open("metal", f"{adapter.name}, with fast math", driver)
