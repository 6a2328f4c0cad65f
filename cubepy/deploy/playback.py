"""Runs a bundle's plans on a device."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Sequence

import numpy as np

from cubepy.backends.shader import Binding, Shader
from cubepy.deploy.cut_loops import watching_loops
from cubepy.deploy.format.contents import (
    ALIGNMENT,
    CUT_LOOPS_WORD,
    FAULT_BUFFER,
    OVERFLOW,
    PLACEHOLDERS,
    Contents,
    Kernel,
)
from cubepy.deploy.work import work_of_steps
from cubepy.dsl.passes.cut_loops import cut_loops_site
from cubepy.dsl.types import SCALAR_TYPES, HostArray, from_storage, storage_dtype, to_storage, widened
from cubepy.errors import BoundsError, BundleError, CubeError, DeviceError, KernelAssertionError, RangeError
from cubepy.runtime.compiling import require_support
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue

_FAULTS = {"bounds": BoundsError, "assert": KernelAssertionError}
_VALUES = {placeholder: SCALAR_TYPES[name] for name, placeholder in PLACEHOLDERS.items()}
_BROWSERS_ONLY = b"enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n"


class Playback:
    def __init__(self, contents: Contents, queue: Queue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        self._variants, self._faults = contents.variants, [kernel.faults for kernel in contents.kernels]
        self._names, target = [kernel.name for kernel in contents.kernels], queue.target
        for kernel in contents.kernels:
            if target.language not in kernel.codes:
                raise DeviceError(
                    f"the bundle has no code of kernel `{kernel.name}` for {queue.label}. Use another device."
                )
            require_support(_shader(kernel), queue.label, target.features, queue.limits)
        work = work_of_steps(contents)
        if target.has_loop_faults:
            contents = watching_loops(contents, target.language)
        programs = [_compile(kernel, queue) for kernel in contents.kernels]
        self._buffers = [queue.allocate(buffer.size) for buffer in contents.buffers]
        for own, buffer in zip(self._buffers, contents.buffers, strict=True):
            start = np.zeros(buffer.size, np.uint8)
            start[: len(buffer.data)] = np.frombuffer(buffer.data, np.uint8)
            queue.write(own, start)
        allocations, self._recordings = [buffer.allocation for buffer in self._buffers], []
        for *_, plan in contents.variants:
            linked = [
                x._replace(program=programs[x.program], scalars=[*x.scalars, next(work)], cubes=math.prod(x.cubes))
                for x in plan.dispatches
            ]
            self._recordings.append(queue.prerecord(linked, allocations, programs))

    def run(self, number: int, inputs: Sequence[HostArray]) -> list[HostArray]:
        """The inputs have the shapes and dtypes of variant `number`."""
        queue, buffers, (_, given, outputs, plan) = self._queue, self._buffers, self._variants[number]
        stored = [np.empty(spec.shape, storage_dtype(spec.dtype)) for spec in outputs]
        reads = [(buffers[k], array) for k, array in zip(plan.outputs, stored, strict=True)]
        fault = np.zeros(ALIGNMENT // 4, np.uint32)
        with self._lock:
            queue.write(buffers[FAULT_BUFFER], fault)
            for k, spec, array in zip(plan.inputs, given, inputs, strict=True):
                queue.write(buffers[k], to_storage(array, spec.dtype))
            queue.replay(self._recordings[number])
            queue.finish([*reads, (buffers[FAULT_BUFFER], fault)])
        if 0 < (token := int(fault[CUT_LOOPS_WORD])) <= len(self._names):  # first, since it may have caused a fault
            raise DeviceError(*cut_loops_site(self._names[token - 1]).pieces)
        if fault[0]:
            raise self._error(*fault.tolist())
        return [from_storage(array, spec.dtype) for spec, array in zip(outputs, stored, strict=True)]

    def _error(self, token: int, site: int, *words: int) -> CubeError:
        if token > len(self._faults) or site >= len(self._faults[token - 1]):
            return BundleError("a kernel reported a fault that the bundle does not list")
        remaining = iter(words)

        def value(placeholder: re.Match[str]) -> str:
            dtype = _VALUES[placeholder[0]]
            return str(np.uint32(next(remaining, 0)).view(widened(dtype).dtype).astype(dtype.dtype))

        kind, message = self._faults[token - 1][site]
        if message.startswith(OVERFLOW):
            return RangeError(message.removeprefix(OVERFLOW))
        return _FAULTS[kind](re.sub(f"[{''.join(_VALUES)}]", value, message))


def _shader(kernel: Kernel, code: bytes = b"", entry_point: str = "main") -> Shader:
    return Shader(
        kernel.name,
        code,
        kernel.units,
        kernel.shared_bytes,
        tuple(Binding(number, is_written) for number, is_written in enumerate(kernel.written)),
        tuple((word, "u32") for word in range(kernel.scalar_bytes // 4)),
        kernel.features,
        entry_point=entry_point,
    )


def _compile(kernel: Kernel, queue: Queue) -> Program:
    target = queue.target
    code = kernel.codes[target.language].inflated()
    if target.language == "wgsl" and not target.is_for_browsers:
        code = code.replace(_BROWSERS_ONLY, b"", 1)
    shader = _shader(kernel, code, kernel.codes[target.language].entry_point)
    return Program(shader, queue.compile(shader, b"")[0])
