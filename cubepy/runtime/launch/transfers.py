"""From a launch's arrays to buffers. Those on the host are copied in, and back if the kernel writes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from cubepy.backends.raw import RawLaunch
from cubepy.dsl import foreign
from cubepy.dsl.types import BF16, HostArray, find_dtype, storage_dtype
from cubepy.errors import DeviceError, LaunchError, LaunchRangeError, RangeError
from cubepy.runtime.arrays import Dense, convert_finite
from cubepy.runtime.launch.arguments import HostArgument
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.stream import Stream


def require_distinct(kernel: str, written: Sequence[Any]) -> None:
    """Each written argument must be able to keep its own result."""
    hosts = [argument for argument in written if type(argument) is HostArgument]
    overlapping = any(np.shares_memory(a.array, b.array) for a, b in itertools.combinations(hosts, 2))
    if overlapping or len(set(map(id, written))) < len(written):
        raise LaunchError(
            f"kernel `{kernel}` is given one array for two arguments that it writes. Pass a copy for one."
        )
    for host in hosts:
        _require_writable(host)


def _require_writable(host: HostArgument) -> None:
    array, library = host.array, "np" if host.torch_tensor is None else "torch"
    if host.dtype is not BF16 and find_dtype(array.dtype) is not host.dtype:
        raise LaunchError(
            f"{host.label} is written, so it must be exactly {host.dtype.dtype}, not {array.dtype}. "
            f"Create it with dtype={library}.{host.dtype.dtype}."
        )
    if not array.flags.writeable:
        raise LaunchError(f"{host.label} is written, but the array is read-only. Pass a copy.")
    if not array.flags.forc and _overlaps_itself(array):
        raise LaunchError(f"{host.label} is written, but its elements share memory, as after `expand`. Pass a copy.")
    if host.torch_tensor is not None and foreign.hides_gradient(host.torch_tensor):
        raise LaunchError(
            f"{host.label} is written, but PyTorch would still take its gradient from the ops that made it. "
            "Pass its .detach(), or launch within torch.no_grad()."
        )


def _overlaps_itself(array: HostArray) -> bool:
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def refuse_mixed(kernel: str, first: Stream, second: Stream) -> NoReturn:
    raise DeviceError(
        f"the arguments of kernel `{kernel}` are on {first.queue.label} and on {second.queue.label}. "
        "Move them to one with tensor.to(device)."
    )


def _narrowed(host: HostArgument) -> HostArray:
    try:
        return convert_finite(np.asarray(host.array), host.dtype, host.label)
    except RangeError as error:
        raise LaunchRangeError(f"{error}. Clip it, or annotate the argument `Array[f64]`.") from None


def dispatch(
    kernel: str,
    stream: Stream,
    program: Program,
    arrays: list[Any],
    scalars: list[Any],
    cubes: int | RawLaunch,
    finish: Callable[[], None] | None = None,
) -> None:
    """Queues a launch whose arrays are all on the device. `finish` runs before the writes reach any views' bases."""
    buffers: list[Any] = [None] * len(program.arrays)
    written = [arrays[argument] for _, argument in program.writes]
    with stream.queue.lock:  # so that no other thread copies a tensor between its new buffer and the write
        for position, argument in program.reads:
            buffers[position] = arrays[argument]._buffer_to_read()
        for position, argument in program.writes:
            buffers[position] = arrays[argument]._buffer_to_write(kernel, arrays, written)
        stream.dispatch(program, buffers, scalars, cubes)
        if finish is not None:
            finish()
        for array in written:
            array._end_launch()


def copy_in(queue: Queue, program: Program, arrays: Sequence[Any]) -> list[Any]:
    operands = list(arrays)
    for argument in program.arrays:
        if type(host := arrays[argument]) is HostArgument:
            buffer = queue.upload(host.array if host.dtype is BF16 else _narrowed(host))
            operands[argument] = Dense(queue, buffer, host.dtype, host.array.shape)
    return operands


def copy_back(queue: Queue, program: Program, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
    written = [argument for _, argument in program.writes if type(arrays[argument]) is HostArgument]
    # Through fresh arrays, so that a kernel's fault leaves the caller's as they were.
    results = [np.empty(arrays[k].array.shape, storage_dtype(arrays[k].dtype)) for k in written]
    if written:
        queue.finish([(operands[k].buffer, result) for k, result in zip(written, results, strict=True)])
    for argument, result in zip(written, results, strict=True):
        arrays[argument].array[...] = result
        if arrays[argument].torch_tensor is not None:
            foreign.mark_written(arrays[argument].torch_tensor)
