"""`cb.raw_kernel`: WGSL or SPIR-V from elsewhere, launched on tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import GenericAlias
from typing import Any

from cubepy.backends.raw import RawInterface, RawLaunch
from cubepy.backends.shader import Binding, Shader
from cubepy.dsl.annotations import Array
from cubepy.dsl.passes.launch import MAX_COLUMNS
from cubepy.dsl.types import SCALAR_TYPES
from cubepy.errors import DeviceError, DTypeError, LaunchError
from cubepy.runtime.arrays import DeviceArray
from cubepy.runtime.compiling import require_support
from cubepy.runtime.device import queue_of
from cubepy.runtime.launch import transfers
from cubepy.runtime.launch.arguments import HostArgument, make_binder
from cubepy.runtime.profiling import metadata
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing
from cubepy.runtime.sizes.symbols import as_size, highest

_DEVICE_FOR = {"wgsl": "wgpu", "spirv": "vulkan"}
# A bare `Array` would narrow NumPy's 64-bit arrays.
_EXACT: dict[str | None, Any] = {name: GenericAlias(Array, SCALAR_TYPES[name]) for name in ("f64", "i64", "u64")}


class RawKernel:
    """Launch it as `kernel[cube_count](*arrays, *scalars)`."""

    def __init__(self, language: str, code: bytes, interface: RawInterface) -> None:
        self._language, self._interface, self._name = language, interface, interface.entry_point
        self._shader = Shader(
            name=self._name,
            code=code,
            units=math.prod(interface.cube) or 1,
            shared_bytes=interface.shared_bytes,
            bindings=tuple(Binding(k, buffer.written) for k, buffer in enumerate(interface.buffers)),
            scalars=tuple((k, dtype) for k, (_, dtype) in enumerate(interface.scalars)),
            features=interface.features,
            fragments=interface.fragments,
            entry_point=self._name,
            is_raw=True,
            rows=math.prod(interface.cube[1:]) or 1,
        )
        of = f"of kernel `{self._name}`"
        self._array_binders = [
            make_binder(f"binding {k} {of}", _EXACT.get(buffer.element, Array), {})
            for k, buffer in enumerate(interface.buffers)
        ]
        self._scalar_binders = [
            make_binder(f"`{name}` {of}", SCALAR_TYPES[dtype], {}) for name, dtype in interface.scalars
        ]
        self._programs: dict[Queue, Program] = {}

    def __getitem__(self, cube_count: int | tuple[int, ...]) -> Callable[..., None]:
        try:
            sizes = tuple(map(as_size, cube_count if isinstance(cube_count, tuple) else (cube_count,)))
        except TypeError:
            sizes = ()
        if not 1 <= len(sizes) <= 3 or not all(0 <= size <= MAX_COLUMNS for size in sizes):
            raise LaunchError(
                f"the cube count of raw kernel `{self._name}` must be 1 to 3 integers from 0 to {MAX_COLUMNS:,}, "
                f"not {cube_count!r}. The shader itself sets the cube size."
            )
        return functools.partial(self._launch, (*sizes, 1, 1)[:3])

    def __call__(self, *args: Any) -> None:
        raise LaunchError("a raw kernel needs a launch size: kernel[cube_count](...)")

    def __repr__(self) -> str:
        return f"<cubepy raw {self._language} kernel {self._name}>"

    def _launch(self, grid: Any, *args: Any) -> None:
        arrays, scalars = self._bind(args)
        streams = list({array._stream: None for array in arrays if type(array) is not HostArgument}) or [queue_of(None)]
        stream = streams[0] if len(streams) == 1 else transfers.refuse_mixed(self._name, *streams[:2])
        program = self._programs.get(stream.queue) or self._compile(stream.queue)
        transfers.require_distinct(self._name, [arrays[argument] for _, argument in program.writes])
        if not all(map(highest, grid)):
            return
        operands = transfers.copy_in(stream.queue, program, arrays)
        sizes = tuple(self._checked_size(k, operand) for k, operand in enumerate(operands))
        if metadata.are_wanted():
            scalars.append(metadata.for_launch(None, operands, is_direct=True))
        transfers.dispatch(self._name, stream, program, operands, scalars, RawLaunch(grid, sizes))
        transfers.copy_back(stream.queue, program, arrays, operands)

    def _bind(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        count, names = len(self._array_binders), ", ".join(name for name, _ in self._interface.scalars)
        if len(args) != count + len(self._scalar_binders):
            then = f" and then {names}" if names else ""
            raise LaunchError(f"kernel `{self._name}` takes {count} arrays{then}, and got {len(args)} arguments")
        arrays: list[Any] = []
        scalars: list[Any] = []
        for bind, value in zip(self._array_binders, args, strict=False):
            bind(value, [], arrays)
        for bind, value in zip(self._scalar_binders, args[count:], strict=True):
            if isinstance(value, DeviceArray) and not value.shape:
                value = self._read_back(value)
            bind(value, scalars, [])
        return arrays, scalars

    def _read_back(self, scalar: Any) -> Any:
        """A raw shader takes its scalars from the host, and cannot be made to load one."""
        if capturing.get() is not None or not hasattr(scalar, "item"):
            raise LaunchError(
                f"a scalar of raw kernel `{self._name}` is a tensor that cannot be read back here. "
                "Declare it in the shader as a storage buffer, or pass a number."
            )
        return scalar.item()

    def _checked_size(self, binding: int, array: Any) -> int:
        size: int = math.prod(array.shape) * array.dtype.size
        _, element, has_triples = self._interface.buffers[binding]
        where = f"binding {binding} of kernel `{self._name}`"
        if not size:
            raise LaunchError(f"{where} is an empty array, which a shader cannot be given")
        # Narrow types may be meant to be read as words.
        if element in ("i32", "u32"):
            if array.dtype.name == "f32":
                raise LaunchError(f"{where} holds integers, not f32")
        elif element in SCALAR_TYPES and element != array.dtype.name:
            raise LaunchError(f"{where} holds {element}, not {array.dtype}")
        if has_triples and array.shape[-1:] == (3,):
            raise LaunchError(f"{where} holds vectors of 3, which lie 4 elements apart. Pad the last axis to 4.")
        return size + -size % 4

    def _compile(self, queue: Queue) -> Program:
        driver, shader = queue.driver, self._shader
        if driver.target.language != self._language:
            kind = _DEVICE_FOR[self._language]
            raise DeviceError(
                f'kernel `{self._name}` is raw {self._language}, which needs cb.device("{kind}"), not {queue.label}'
            )
        require_support(shader, queue.label, driver.target.features, driver.limits)
        self._require_raw_support(queue)
        return self._programs.setdefault(queue, Program(shader, queue.compile(shader, b"")[0]))

    def _require_raw_support(self, queue: Queue) -> None:
        driver, interface, kernel = queue.driver, self._interface, f"kernel `{self._name}`"
        if missing := [extra for extra in interface.extras if extra not in driver.raw_limits.extras]:
            raise DeviceError(f"{kernel} needs {' and '.join(missing)}, which {queue.label} lacks")
        if (count := len(interface.scalars)) > (limit := driver.target.parameter_bytes // 4):
            raise LaunchError(f"{kernel} has {count} scalars, and {queue.label} allows {limit}")
        for axis, size, limit in zip("xyz", interface.cube, driver.raw_limits.cube, strict=False):
            if size > limit:
                raise LaunchError(f"{kernel} has {size:,} units along {axis}, and {queue.label} allows {limit:,}")
        width, plane = math.prod(interface.cube[:1]), driver.limits.plane_size
        if interface.fragments and plane and width % plane:
            raise LaunchError(
                f"{kernel} uses fragments, so its size along x must be a multiple of {plane}, not {width}"
            )


def raw_kernel(code: str | bytes, *, entry_point: str | None = None) -> RawKernel:
    """A kernel from WGSL text, for `wgpu` devices, or from SPIR-V bytes, for `vulkan` devices.

    Its storage buffers are bindings 0, 1, ... of group 0. Its scalars are one struct: a uniform at
    the next binding in WGSL, and the push constants in SPIR-V.
    """
    from cubepy.backends.spirv import reflection as spirv
    from cubepy.backends.wgsl import reflection as wgsl

    if not isinstance(entry_point, str | None):
        raise DTypeError(f"entry_point is a function's name, not a {type(entry_point).__name__}")
    if isinstance(code, str):
        text = code.removeprefix("\ufeff").encode()
        return RawKernel("wgsl", text, wgsl.reflect(text, entry_point))
    if isinstance(code, bytes | bytearray | memoryview):
        return RawKernel("spirv", bytes(code), spirv.reflect(bytes(code), entry_point))
    raise DTypeError(f"raw_kernel takes WGSL as a str or SPIR-V as bytes, not a {type(code).__name__}")
