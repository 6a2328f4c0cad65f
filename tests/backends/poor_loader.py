"""Builds poor_loader.c."""

import functools
import os
import re
import tempfile
from pathlib import Path

from tests import rigs
from tests.deploy import native


@functools.cache
def _built():
    native.require_programs("cc")
    folder, include = tempfile.TemporaryDirectory(), rigs.khronos_headers("vulkan/vulkan_core.h")
    source, library = Path(__file__).with_suffix(".c"), Path(folder.name, "libvulkan.so.1")
    native.call("cc", "-shared", "-fPIC", "-I", include, source, "-o", library, "-ldl")
    return folder


def environment(**limits):
    """The variables that put it before the real loader, in another process."""
    rigs.open_device("vulkan")
    search = os.pathsep.join(filter(None, [_built().name, os.environ.get("LD_LIBRARY_PATH")]))
    real = re.search(r"/\S*/libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0]
    return {"LD_LIBRARY_PATH": search, "REAL_LOADER": real, **{name: str(value) for name, value in limits.items()}}


def events(log, kind):
    """The numbers of that kind in its `eventLog`."""
    return [int(number) for number in re.findall(rf"^{kind} (\d+)$", log.read_text(), re.MULTILINE)]
