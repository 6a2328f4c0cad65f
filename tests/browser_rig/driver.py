"""The driver protocol, forwarded to page.js. Commands travel in batches, when a result is needed."""

import atexit
import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile

import numpy as np

from cubepy.backends.driver import GRANULE, SOFTWARE, Adapter, Driver, Limits
from cubepy.backends.hardware import identify
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.errors import DeviceError
from cubepy.runtime.launch.kernel import EMIT_TARGETS
from tests.browser_rig import relay

_FEATURES = {"f16": "shader-f16", "planes": "subgroups"}
_MAX_BATCH_BYTES = 64 << 20


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


class Page:
    def __init__(self, executable):
        # The browser brings its own Vulkan loader and driver, which must not meet the suite's.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_") and k != "LD_LIBRARY_PATH"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
        command, pipe = [sys.executable, relay.__file__, executable], subprocess.PIPE
        self._relay = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        self._owner = os.getpid()
        atexit.register(self._close)
        self.numbers = itertools.count()
        self.description, _ = self._receive()

    def run(self, commands, payload=b""):
        """Execute the commands, and return the bytes that they read."""
        if self._relay.stdin.closed or self._relay.poll() is not None:
            raise self._gone()
        header = json.dumps(commands).encode()
        relay.send(self._relay.stdin, struct.pack("<I", len(header)) + header + payload)
        outcome, results = self._receive()
        if outcome["error"]:
            raise DeviceError(f"Chromium failed: {outcome['error']}")
        return results

    def _receive(self):
        message = relay.receive(self._relay.stdout)
        if message is None:
            raise self._gone()
        end = 4 + struct.unpack_from("<I", message)[0]
        return json.loads(message[4:end]), np.frombuffer(message, np.uint8, offset=end)

    def _gone(self):
        self._log.seek(0)
        return DeviceError(f"Chromium has closed: {self._log.read().decode(errors='replace')}")

    def _close(self):
        if os.getpid() == self._owner:
            self._relay.communicate()


@functools.cache
def shared_page():
    if not (find_chromium() and importlib.util.find_spec("playwright")):
        raise DeviceError("Chromium or Playwright is not installed")
    return Page(find_chromium())


def _whole_words(size):
    return size + -size % 4


class BrowserDriver(Driver):
    def __init__(self, page):
        self._page = page
        self._commands, self._payload = [], bytearray()
        limits, offered = page.description["limits"], page.description["features"]
        self.identity = page.description["name"]
        features = tuple(ours for ours, theirs in _FEATURES.items() if theirs in offered)
        self.target = dataclasses.replace(EMIT_TARGETS["wgsl"], features=features)
        self.limits = Limits(
            max_units=limits["maxComputeInvocationsPerWorkgroup"],
            max_shared_bytes=limits["maxComputeWorkgroupStorageSize"],
            max_buffers=limits["maxStorageBuffersPerShaderStage"],
            max_array_bytes=limits["maxStorageBufferBindingSize"] // GRANULE * GRANULE,
            plane_size=None,
            fragments=(),
            hardware=identify(Adapter("SwiftShader", SOFTWARE), self.identity),
        )

    def _attach(self, data):
        """Add bytes to the batch. Returns their start and size there."""
        start = len(self._payload)
        self._payload += bytes(data).ljust(_whole_words(len(data)), b"\0")
        return start, len(self._payload) - start

    def _flush(self):
        commands, payload = self._commands, self._payload
        self._commands, self._payload = [], bytearray()
        return self._page.run(commands, payload)

    def allocate(self, size):
        number = next(self._page.numbers)
        self._commands.append(("allocate", number, size))
        return number

    def free(self, allocation):
        self._commands.append(("free", allocation))

    def write(self, allocation, data, offset=0):
        self._commands.append(("write", allocation, *self._attach(data), offset))
        self.submit()

    def read(self, requests):
        self._commands += [("read", allocation, _whole_words(array.size)) for allocation, array in requests]
        results = self._flush()
        for _, array in requests:
            array[:], results = results[: array.size], results[_whole_words(array.size) :]

    def copy(self, source, destination, size):
        self._commands.append(("copy", source, destination, _whole_words(size)))

    def compile(self, shader, saved):
        """At once and alone, so that a refusal names this kernel and loses no queued work."""
        number = next(self._page.numbers)
        self._page.run([("compile", number, shader.code.decode(), [binding.written for binding in shader.bindings])])
        return number, b""

    def record(self, pipeline, allocations, scalars, cubes):
        self._commands.append(("dispatch", pipeline, list(allocations), *self._attach(scalars), fold_cubes(cubes)))

    def submit(self):
        if len(self._payload) > _MAX_BATCH_BYTES:
            self._flush()

    def wait(self):
        if self._commands:
            self._flush()
