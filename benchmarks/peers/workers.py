"""Peers that bring their own Vulkan or WebGPU stack. Each has its own process, where a crash costs one case."""

import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.peers import graphs
from benchmarks.timing import median_seconds

NCNN, ORT = "ncnn", "ORT WebGPU"
# Each one's driver here, and the modules that it needs.
_DRIVERS = {NCNN: ("ncnn_vulkan", ["ncnn"]), ORT: ("ort_webgpu", ["onnx", "onnxruntime", "onnxruntime_ep_webgpu"])}

_modes = []  # in a worker: the ways to run the network that was loaded last


def is_installed(peer):
    return all(map(importlib.util.find_spec, _DRIVERS[peer][1]))


def _load(peer, name, *arguments):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    _modes.clear()
    _modes.extend(importlib.import_module(f"benchmarks.peers.{_DRIVERS[peer][0]}").modes(name, *arguments))
    for run in _modes:
        run()


def _measure(name):
    return [(median_seconds(run), graphs.finished(name, run())) for run in _modes]


class Worker:
    def __init__(self, peer):
        self._peer, self._process, self._loading, self._name = peer, None, None, None

    def load(self, name, weights, x, dtype):
        """Start to load and compile a network, while the caller does something that is not timed."""
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._name, self._loading = name, self._process.submit(_load, self._peer, name, weights, x, dtype)

    def wait(self):
        """Until it is idle. `measure` raises whatever went wrong."""
        self._loading.exception()

    def measure(self):
        """The seconds for a call and the output, in each of the peer's modes."""
        try:
            self._loading.result()
            return self._process.submit(_measure, self._name).result()
        except Exception:
            self.close()
            raise

    def close(self):
        if self._process is not None:
            self._process.shutdown()
            self._process = None
