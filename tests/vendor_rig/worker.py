"""Runs on one of the rig's GPUs: compiles the cases that a request names, and writes a row for each kernel."""

import contextlib
import ctypes
import json
import os
import re
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import cubepy as cb
from cubepy.backends.spirv.binary import Binary
from cubepy.backends.vulkan.driver import VulkanDriver
from cubepy.dsl.passes import pipeline
from cubepy.runtime.profiling import metadata
from cubepy.runtime.queue import Queue
from tests.vendor_rig.assembly import summarise
from tests.vendor_rig.cases import CASES
from tests.vendor_rig.executables import enable_capture, executable_of
from tests.vendor_rig.gpus import GPUS


@contextlib.contextmanager
def _printed_into(listings):
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)
        file.seek(0)
        if text := file.read():
            listings["printed"] = text


class Watcher:
    """Knows each pipeline's executable, and which pipelines were compiled or launched since `used` was cleared."""

    def __init__(self):
        self.used = {}  # with what the launch says of its method
        self.compiled = weakref.WeakKeyDictionary()
        compile_, dispatch, lock = VulkanDriver.compile, Queue.dispatch, threading.Lock()

        def compile_and_read(driver, shader, saved):
            with lock:  # Intel's listings change in length when two threads ask for them
                with _printed_into(printed := {}):
                    made, _ = compile_(driver, shader, b"")
                executable = executable_of(driver._device, made.handle)
            self.compiled[made] = shader, executable._replace(listings=executable.listings | printed)
            self.used.setdefault(made, "")
            return made, b""

        def dispatch_and_note(queue, program, buffers, scalars, cubes):
            taint = dispatch(queue, program, buffers, scalars, cubes)
            if program.pipeline is not None and program.pipeline in self.compiled:
                self.used[program.pipeline] = metadata.metadata_in(scalars).detail
            return taint

        enable_capture()
        VulkanDriver.compile, Queue.dispatch = compile_and_read, dispatch_and_note
        metadata.profiles.append(self)  # or launches would carry no metadata


def _rows(watcher, gpu, case, dump):
    profile, run = CASES[case]
    watcher.used.clear()
    try:
        with cb.device("vulkan", profile=profile) as device:
            run()
            device.sync()
    except cb.CubeError as error:
        yield {"error": f"{type(error).__name__}: {error}"}
        return
    if not watcher.used:
        yield {"error": "no kernel was compiled"}
    for number, (used, method) in enumerate(watcher.used.items()):
        shader, executable = watcher.compiled[used]
        row = summarise(executable, GPUS[gpu].driver)
        written = sum(binding.written for binding in shader.bindings)
        if (stored := row.pop("most_buffers_stored")) < written:
            row["error"] = f"lost its stores: it writes {written} of its buffers, and the machine code {stored}"
        for title, text in executable.listings.items() if dump else ():
            Path(dump, re.sub(r"\W+", "-", f"{gpu} {case} {number} {shader.name} {title}") + ".txt").write_text(text)
        about = {"kernel": shader.name, "method": method, "units": shader.units, "shared_bytes": shader.shared_bytes}
        yield about | row | {"statistics": executable.statistics, "driver": device.limits.hardware.driver}


def main(gpu, cases, result, dump, has_workaround):
    if not has_workaround:
        pipeline.avoid_signed_maxima = lambda module, target: module
        Binary.has_signed_max = lambda binary: False
    watcher = Watcher()
    rows = [{"gpu": gpu, "case": case, **row} for case in cases for row in _rows(watcher, gpu, case, dump)]
    Path(result).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
