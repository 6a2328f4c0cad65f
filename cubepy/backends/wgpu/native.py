"""The calls that go straight to wgpu-native, because wgpu-py makes them slowly or not at all.

This is the only file that uses wgpu-py's internals, which is why the dependency is held to one minor version.
"""

from __future__ import annotations

import copy
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api

from cubepy.backends.driver import SPIN_SECONDS
from cubepy.backends.interrupts import uninterrupted
from cubepy.dsl.types import HostArray
from cubepy.errors import DeviceError, OutOfMemoryError

_ffi, _lib = _api.ffi, _api.lib
_checked = _api.libf  # the same functions, which raise what wgpu reports

_LONGEST_SLEEP = 2e-3

F = TypeVar("F", bound=Callable[..., Any])

# A dispatch's pipeline, or None for the last one's; its bind group; the offset of its scalars; and its grid.
Encodable = tuple[Any, Any, Any, int, int, int]


def _abandon_objects() -> None:
    """A forked child lacks the driver's threads, so releasing anything there crashes or hangs."""
    for owner in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
        owner.__del__ = lambda self: None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_objects)


def _quicken_types(parser: Any) -> None:
    """For each new type's name, cffi parses all of wgpu's typedefs again. Show it only those that the name uses."""

    def parse(source: str) -> Any:
        narrow, used = copy.copy(parser), (f"typedef {word}" for word in re.findall(r"\w+", source))
        narrow._declarations = {key: parser._declarations[key] for key in used if key in parser._declarations}
        return type(parser)._parse(narrow, source)

    if hasattr(parser, "_parse") and hasattr(parser, "_declarations"):
        parser._parse = parse


_quicken_types(getattr(_ffi, "_parser", None))


def translating_errors(method: F) -> F:
    @functools.wraps(method)
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except (wgpu.GPUError, RuntimeError) as error:
            if isinstance(error, DeviceError):
                raise
            is_memory = isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower()
            raise (OutOfMemoryError if is_memory else DeviceError)(f"wgpu failed: {error}") from error

    return cast(F, call)


def encodable(pipeline: Any, group: Any, offset: int, grid: Sequence[int]) -> Encodable:
    """It keeps neither the pipeline nor the group alive."""
    x, y, z = (*grid, 1, 1)[:3]
    return pipeline and pipeline._internal, group._internal, _ffi.new("uint32_t *", offset), x, y, z


def encode(compute_pass: Any, dispatches: Sequence[Encodable]) -> None:
    """wgpu checks these when their encoder is finished, so nothing is lost by not asking now."""
    handle, set_pipeline = compute_pass._internal, _lib.wgpuComputePassEncoderSetPipeline
    bind, dispatch = _lib.wgpuComputePassEncoderSetBindGroup, _lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, group, offset, x, y, z in dispatches:
        if pipeline is not None:
            set_pipeline(handle, pipeline)
        bind(handle, 0, group, 1, offset)
        dispatch(handle, x, y, z)


def trusted_module(device: Any, code: bytes) -> Any:
    """Without wgpu's own bounds checks and loop counters, which slow a kernel that has guarded itself."""
    text = _ffi.new("char[]", code)
    source = _ffi.new("WGPUShaderSourceWGSL *", {"code": {"data": text, "length": len(code)}})
    source.chain.sType = _lib.WGPUSType_ShaderSourceWGSL
    descriptor = _ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": _ffi.addressof(source.chain)})
    return _api.GPUShaderModule(
        "", _checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0), device
    )


def write(device: Any, buffer: Any, offset: int, data: Any) -> None:
    view = _ffi.from_buffer(data)
    _checked.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, view, len(view))


def tick_seconds(device: Any) -> float:
    return float(_lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


_outcomes: dict[int, str | None] = {}  # for each buffer whose mapping has ended, why it failed


@_ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _on_mapped(status: int, message: Any, token: Any, _: Any) -> None:
    has_failed = status != _lib.WGPUMapAsyncStatus_Success
    _outcomes[int(_ffi.cast("uintptr_t", token))] = _api.from_c_string_view(message) if has_failed else None


class Mappable:
    """A buffer that the host reads or writes. Its thread polls for it: wgpu-py's would add two wake-ups."""

    def __init__(self, device: Any, size: int, for_writing: bool, spins: bool) -> None:
        usage = "MAP_WRITE|COPY_SRC" if for_writing else "MAP_READ|COPY_DST"
        self.buffer, self.size = device.create_buffer(size=size, usage=usage), size
        self._device, self._spin_seconds = device, SPIN_SECONDS * spins
        self._mode = _lib.WGPUMapMode_Write if for_writing else _lib.WGPUMapMode_Read
        self._token = int(_ffi.cast("uintptr_t", self.buffer._internal))
        self._callback = _ffi.new(
            "WGPUBufferMapCallbackInfo *",
            {
                "mode": _lib.WGPUCallbackMode_AllowProcessEvents,
                "callback": _on_mapped,
                "userdata1": self.buffer._internal,
            },
        )
        self.buffer.on_mapped = _on_mapped  # releasing the buffer can call it, even while Python exits
        self._asked = 0  # the bytes that are mapped, or soon will be

    @uninterrupted
    def ask(self, size: int) -> None:
        """Have it mapped once the work submitted so far is done with it."""
        _outcomes.pop(self._token, None)
        _checked.wgpuBufferMapAsync(self.buffer._internal, self._mode, 0, size, self._callback[0])
        self._asked = size

    def wait(self) -> HostArray:
        """Its bytes, which are valid until `unmap`."""
        start = time.perf_counter()
        while not self.is_ready():
            if (waited := time.perf_counter() - start) > self._spin_seconds:
                time.sleep(min(waited / 50, _LONGEST_SLEEP))
        if (problem := _outcomes[self._token]) is not None:
            raise DeviceError(f"wgpu could not map a buffer: {problem}")
        is_written = self._mode == _lib.WGPUMapMode_Write
        locate = _checked.wgpuBufferGetMappedRange if is_written else _checked.wgpuBufferGetConstMappedRange
        return np.frombuffer(_ffi.buffer(locate(self.buffer._internal, 0, self._asked), self._asked), np.uint8)

    @uninterrupted  # Ctrl-C within the callback would be lost, and its news with it
    def is_ready(self) -> bool:
        if self._token not in _outcomes:
            _checked.wgpuDevicePoll(self._device._internal, False, _ffi.NULL)
        return self._token in _outcomes

    def unmap(self) -> None:
        """Also if a wait for it was interrupted."""
        if self._asked:
            while not self.is_ready():
                time.sleep(_LONGEST_SLEEP)
            self._unmap()

    @uninterrupted
    def _unmap(self) -> None:
        self._asked = 0
        if _outcomes.pop(self._token) is None:
            _checked.wgpuBufferUnmap(self.buffer._internal)
