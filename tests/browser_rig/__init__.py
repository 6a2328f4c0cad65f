"""Runs the WGSL that `emit("wgsl")` gives on Chromium's own WebGPU, as one more device of the suite."""

from cubepy.runtime.device import Device
from tests.browser_rig.driver import BrowserDriver, shared_page


def open_device():
    """A new device, in the one browser that this process starts."""
    driver = BrowserDriver(shared_page())
    return Device._open("chromium", driver.identity, driver)
