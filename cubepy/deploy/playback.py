"""Runs a bundle's plans on a device."""

from __future__ import annotations

import re
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from cubepy.backends.shader import Binding, Shader
from cubepy.deploy.choosing import Shapes, choose_plan
from cubepy.deploy.cut_loops import watching_loops
from cubepy.deploy.format.contents import (
    ALIGNMENT,
    CUT_LOOPS_WORD,
    FAULT_BUFFER,
    MAX_SIZE,
    OVERFLOW,
    PLACEHOLDERS,
    Contents,
    Kernel,
    Kind,
    Variant,
)
from cubepy.deploy.storage import Storage
from cubepy.deploy.work import guessed_work
from cubepy.dsl.passes.cut_loops import cut_loops_site
from cubepy.dsl.types import SCALAR_TYPES, HostArray, from_storage, storage_dtype, to_storage, widened
from cubepy.errors import BoundsError, BundleError, CubeError, DeviceError, KernelAssertionError, RangeError
from cubepy.runtime.compiling import require_support
from cubepy.runtime.profiling.metadata import LaunchMetadata
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue, Recording
from cubepy.runtime.replay.plan import Dispatch
from cubepy.runtime.replay.sizing import SpareCubes
from cubepy.runtime.sizes.expressions import Operation

T = TypeVar("T")

_FAULTS = {"bounds": BoundsError, "assert": KernelAssertionError}
_VALUES = {placeholder: SCALAR_TYPES[name] for name, placeholder in PLACEHOLDERS.items()}
_BROWSERS_ONLY = b"enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n"
_MAX_SIZINGS, _MAX_RECORDINGS = 256, 64
_SPOILT = "an earlier run failed, so the bundle's state is unknown. Call reset() first."


class _Sizing(NamedTuple):
    """What an entry does for inputs of some shapes."""

    variant: Variant
    words: HostArray
    shapes: list[tuple[int, ...]]  # of the outputs
    cubes: tuple[int, ...]
    work: list[int]
    key: Hashable  # of its recording


class Playback:
    def __init__(self, contents: Contents, queue: Queue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        self._faults = [kernel.faults for kernel in contents.kernels]
        self._names, target = [kernel.name for kernel in contents.kernels], queue.target
        for kernel in contents.kernels:
            if target.language not in kernel.codes:
                raise DeviceError(
                    f"the bundle has no code of kernel `{kernel.name}` for {queue.label}. Use another device."
                )
            require_support(_shader(kernel), queue.label, target.features, queue.limits)
        # Without its data, which would keep its source alive.
        self._contents = contents._replace(buffers=tuple(each._replace(data=b"") for each in contents.buffers))
        watched = watching_loops(contents, target.language) if target.has_loop_faults else contents
        self._entries, self._programs = watched.entries, [_compile(kernel, queue) for kernel in watched.kernels]
        self._storage = Storage(contents.buffers, queue)
        self.has_state, self._is_spoilt = any(each.kind == Kind.STATE for each in contents.buffers), False
        self._sizings: dict[Hashable, _Sizing] = {}
        self._spares: dict[int, SpareCubes] = {}  # by the id of a variant
        self._recordings: dict[Hashable, Recording] = {}

    def as_loaded(self) -> Contents:
        return self._contents._replace(buffers=self._storage.as_loaded())

    def reset(self) -> None:
        with self._lock:
            self._is_spoilt = self.has_state
            self._storage.reset()
            self._is_spoilt = False

    def seed(self, value: int) -> None:
        with self._lock:
            for own, buffer in zip(self._storage.buffers, self._contents.buffers, strict=True):
                if buffer.kind == Kind.RANDOM:
                    self._queue.write(own, np.frombuffer(struct.pack("<QQ", value, 0), np.uint8))

    def run(self, entry: int, inputs: Sequence[HostArray]) -> list[HostArray]:
        """The inputs have the dtypes of that entry."""
        queue, buffers, shapes = self._queue, self._storage.buffers, tuple(array.shape for array in inputs)
        fault = np.zeros(ALIGNMENT // 4, np.uint32)
        with self._lock:
            if self._is_spoilt:
                raise BundleError(_SPOILT)
            sizing = _cached(self._sizings, _MAX_SIZINGS, (entry, shapes), lambda: self._size(entry, shapes))
            recording = _cached(self._recordings, _MAX_RECORDINGS, sizing.key, lambda: self._record(sizing))
            variant, outputs = sizing.variant, sizing.variant.outputs
            stored = [np.empty(shape, storage_dtype(x.dtype)) for x, shape in zip(outputs, sizing.shapes, strict=True)]
            reads = [(buffers[port.buffer], array) for port, array in zip(outputs, stored, strict=True)]
            queue.write(buffers[FAULT_BUFFER], fault)
            queue.write(buffers[variant.sizes_buffer], sizing.words)
            for port, array in zip(variant.inputs, inputs, strict=True):
                queue.write(buffers[port.buffer], to_storage(array, port.dtype))
            self._is_spoilt = self.has_state
            queue.replay(recording)
            queue.finish([*reads, (buffers[FAULT_BUFFER], fault)])
            if 0 < (token := int(fault[CUT_LOOPS_WORD])) <= len(self._names):  # first: it may have caused a fault
                raise DeviceError(*cut_loops_site(self._names[token - 1]).pieces)
            if fault[0]:
                raise self._error(*fault.tolist())
            self._is_spoilt = False
        return [from_storage(array, port.dtype) for port, array in zip(outputs, stored, strict=True)]

    def output_shapes(self, entry: int, shapes: Shapes) -> Shapes:
        variant, values = choose_plan(self._entries[entry], shapes, self._contents.buffers)
        return tuple(tuple(values[axis] for axis in port.shape) for port in variant.outputs)

    def share_a_plan(self, entry: int, each_call: Iterable[Shapes]) -> bool:
        if not any(variant.guards for variant in self._entries[entry].variants):
            return True
        return len({id(choose_plan(self._entries[entry], each, self._contents.buffers)[0]) for each in each_call}) == 1

    def _size(self, entry: int, shapes: Shapes) -> _Sizing:
        variant, values = choose_plan(self._entries[entry], shapes, self._contents.buffers)
        words = np.array([values[word] for word in variant.size_words], np.int64).astype(np.uint32)
        cubes, kernels = tuple(values[step.cubes] for step in variant.steps), self._contents.kernels
        work = [values[step.work] or guessed_work(kernels[step.kernel], values[step.cubes]) for step in variant.steps]
        if id(variant) not in self._spares:
            is_fixed = [variant.expressions[step.cubes].operation == Operation.CONSTANT for step in variant.steps]
            most = [count if fixed else MAX_SIZE for count, fixed in zip(cubes, is_fixed, strict=True)]
            self._spares[id(variant)] = SpareCubes(most, self._queue.limits.hardware.cores)
        cubes = self._spares[id(variant)].added(cubes)
        outputs = [tuple(values[axis] for axis in port.shape) for port in variant.outputs]
        # A recording is cut into submissions by its work, so it does not serve for much more.
        return _Sizing(variant, words, outputs, cubes, work, (id(variant), cubes, sum(work).bit_length()))

    def _record(self, sizing: _Sizing) -> Recording:
        dispatches = [
            Dispatch(self._programs[step.kernel], step.buffers, [*_words(step.scalars), LaunchMetadata(work)], cubes)
            for step, cubes, work in zip(sizing.variant.steps, sizing.cubes, sizing.work, strict=True)
            if cubes
        ]
        return self._queue.prerecord(dispatches, [each.allocation for each in self._storage.buffers], self._programs)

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


def _cached(cache: dict[Hashable, T], limit: int, key: Hashable, make: Callable[[], T]) -> T:
    """The least recently used goes first."""
    cache[key] = found = cache.pop(key, None) or make()
    if len(cache) > limit:
        del cache[next(iter(cache))]
    return found


def _words(scalars: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(scalars) // 4}I", scalars)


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
