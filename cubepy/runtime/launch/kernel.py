"""`@cb.kernel`: a function that is compiled for the arguments that it is launched with."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

from cubepy.backends.shader import build_shader
from cubepy.dsl.captures import Captures
from cubepy.dsl.function import Function
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir.nodes import TOTAL_PARAMETER, Geometry, TileGeometry
from cubepy.dsl.location import is_library_file
from cubepy.dsl.signature import Argument, Checks
from cubepy.dsl.target import FEATURES, Target
from cubepy.dsl.types import ScalarType
from cubepy.errors import DeviceError, LaunchError
from cubepy.runtime.arrays import MAX_ELEMENTS
from cubepy.runtime.compiling import Specialisation, require_support
from cubepy.runtime.device import chosen_device, queue_of
from cubepy.runtime.launch import arguments, tiles, transfers
from cubepy.runtime.launch.arguments import NO_ANNOTATION, Binder, HostArgument
from cubepy.runtime.launch.backward import Derivatives, Launch, backward_kernel
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.profiling import metadata
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import Size, Symbols, as_size, highest, maximum, minimum, planning

_MAX_PROGRAMS = 512  # per kernel, in memory
_MANY_CUBES = 256  # a launch of so many may outlast the next one's Python, so the GPU should not wait for a batch

# What `emit` assumes: any feature may be asked for, and nothing else of the device.
EMIT_TARGETS = {
    "spirv": Target(
        "spirv", tuple(f for f in FEATURES if f != "float_atomics"), loses_loop_values=True, miscompiles_signed_max=True
    ),
    "wgsl": Target(
        "wgsl",
        ("f16", "i64", "f64", "planes"),
        parameter_bytes=256,
        lane_stores=False,
        has_fast_math=True,
        is_for_browsers=True,
        checks_barriers=True,
        loses_loop_values=True,
        miscompiles_signed_max=True,
    ),
    "msl": Target("msl", ("f16", "i64", "planes", "fragments"), 128, 4096, has_fast_math=True),
}

Dimensions = int | tuple[int, ...]
Cube = tuple[int, int, int]


class Kernel:
    """Launch it as `kernel.forall(*shape)(...)`, `kernel.tiles(*grid)(...)` or `kernel[cube_count, cube_dim](...)`."""

    def __init__(self, function: Function, checked: bool) -> None:
        functools.update_wrapper(self, function._python, updated=())
        self._definition = _Definition(function, checked)
        self._bound: tuple[Any, ...] = ()

    def forall(self, *shape: Dimensions) -> Launcher:
        """A launcher that runs the body once for each index of `shape`."""
        if len(shape) == 1 and type(total := shape[0]) is int and 0 <= total <= MAX_ELEMENTS:
            return Launcher(self, 1, [0, total, total])
        sizes = self._sizes("forall's shape", shape[0] if len(shape) == 1 else shape, lowest=0)
        return Launcher(self, len(sizes), [0, self._total(sizes, 1, "indices"), *sizes])

    def tiles(self, *grid: Dimensions) -> Launcher:
        """A launcher that runs the body once for each index of `grid`, with a whole cube to work on its slices."""
        sizes = self._sizes("the grid", grid[0] if len(grid) == 1 else grid, lowest=0)
        return Launcher(self, TileGeometry((1, 1, 1), len(sizes)), [0, self._total(sizes, 1, "tiles"), *sizes])

    def __getitem__(self, launch: tuple[Dimensions, Dimensions]) -> Launcher:
        if not isinstance(launch, tuple) or len(launch) != 2:
            raise LaunchError(f"launch it as {self._definition.name}[cube_count, cube_dim](...), not with [{launch!r}]")
        count, cube = self._sizes("the cube count", launch[0], 0, 3), self._sizes("the cube size", launch[1], 1, 3)
        return Launcher(
            self, (int(cube[0]), int(cube[1]), int(cube[2])), [0, self._total(count, math.prod(cube), "units"), *count]
        )

    def _sizes(self, what: str, given: Any, lowest: int, axes: int = 0) -> tuple[int, ...]:
        try:
            sizes = tuple(map(as_size, given if isinstance(given, tuple | list) else (given,)))
        except TypeError:
            sizes = ()
        if not sizes or any(size < lowest for size in sizes) or (axes and len(sizes) > axes):
            count = f"1 to {axes}" if axes else "one or more"
            raise LaunchError(
                f"{what} of kernel `{self._definition.name}` must be {count} integers from {lowest} up, not {given!r}"
            )
        return sizes + (1,) * (axes - len(sizes))

    def _total(self, sizes: tuple[int, ...], each: int, what: str) -> int:
        total = math.prod(sizes)
        if any(size > MAX_ELEMENTS for size in (total * each, *sizes)):
            raise LaunchError(
                f"a launch of `{self._definition.name}` over {sizes} passes the limit of {MAX_ELEMENTS:,} {what}"
            )
        return total

    def __get__(self, instance: object, owner: type | None = None) -> Kernel:
        if instance is None:
            return self
        method = object.__new__(Kernel)
        vars(method).update(vars(self), _bound=(instance,))
        return method

    def __call__(self, *args: Any, **keywords: Any) -> None:
        name = self._definition.name
        raise LaunchError(
            f"kernel `{name}` needs a launch size: {name}.forall(n)(...) or {name}[cube_count, cube_dim](...)"
        )

    def __repr__(self) -> str:
        return f"<cubepy kernel {self._definition.name}>"


class _Definition:
    """What all launches of a kernel share: how to bind arguments, and the programs made so far."""

    def __init__(self, function: Function, checked: bool) -> None:
        self.function = function
        self.name = function._name
        self.checked = checked
        self.binders: list[Binder] | None = None  # made at the first launch, unless it is generic
        self.arity = -1
        self.programs: dict[tuple[Any, ...], Program] = {}
        # What it captures, and its description, which is part of each program's key.
        self.outside: tuple[Captures, str] | None = None
        self._binders: dict[tuple[Any, ...], list[Binder]] = {}

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Binder], Sequence[Any]]:
        """The slow path: keywords, defaults, `TypeVar`s, and mistakes."""
        function, parameters = self.function, self.function._signature.parameters
        for parameter in parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise function._locate_parameter(parameter.name).error(
                    "a kernel cannot take `*args` or `**kwargs`", "Name each parameter, or take one tuple."
                )
        try:
            bound = function._signature.bind(*args, **keywords)
        except TypeError as error:
            given, names = len(args) + len(keywords), ", ".join(parameters)
            raise LaunchError(
                f"kernel `{self.name}` takes {len(parameters)} arguments ({names}), and got {given}: {error}"
            ) from None
        bound.apply_defaults()
        generics = self._resolve_generics(bound.arguments)
        key = tuple(generics.values())
        if key not in self._binders:
            self._binders[key] = [self._binder(name, generics) for name in parameters]
        if not generics and all(p.kind is not inspect.Parameter.KEYWORD_ONLY for p in parameters.values()):
            self.binders, self.arity = self._binders[key], len(parameters)
        return self._binders[key], list(bound.arguments.values())

    def _resolve_generics(self, values: Mapping[str, Any]) -> dict[Any, ScalarType]:
        """Each `TypeVar` takes the dtype of the first array annotated with it."""
        generics: dict[Any, Any] = {}
        for name, value in values.items():
            element = arguments.element_annotation(self.function._annotations.get(name))
            if isinstance(element, TypeVar) and generics.get(element) is None:
                generics[element] = arguments.dtype_of(value)
        return generics

    def warn_unwatched(self, queue: Queue) -> None:
        """Silence from the debug mode would be taken to mean that there is no race."""
        if not is_library_file(self.function._path):
            warnings.warn(
                f"kernel `{self.name}` is not checked for races: it runs on {queue.label}, where its tensors are. "
                "Make them within the `with` block, move them with .to(cb.device()), or pass NumPy arrays.",
                stacklevel=3,
            )

    def _binder(self, name: str, generics: Mapping[Any, ScalarType]) -> Binder:
        annotation = self.function._annotations.get(name, NO_ANNOTATION)
        try:
            return arguments.make_binder(f"argument `{name}` of kernel `{self.name}`", annotation, generics)
        except arguments.UnknownAnnotation:
            raise self.function._locate_parameter(name).error(
                "a kernel's parameter cannot have this type",
                "Annotate it with a dtype such as `f32`, `Array[f32]`, `Const[...]`, a tuple or a frozen dataclass.",
            ) from None

    def look_outside(self) -> tuple[Captures, str]:
        captures = Captures()
        self.outside = captures, captures.describe(self.function)
        return self.outside

    def specialise(self, key: tuple[Any, ...]) -> Specialisation:
        queue, layout, _, *signature = key
        geometry = _geometry(layout, queue.target)
        if geometry.units > queue.limits.max_units:
            size = " x ".join(map(str, geometry.cube)) + " = " if geometry.cube[0] != geometry.units else ""
            raise LaunchError(
                f"the cube size of kernel `{self.name}` is {size}{geometry.units} units, "
                f"and {queue.label} allows {queue.limits.max_units}"
            )
        checks = Checks.PYTHON if self.checked else Checks.AUDIT if queue.audits else Checks.NONE
        machine = tiles.machine_of(queue) if isinstance(geometry, TileGeometry) else None
        return Specialisation(self.function, signature, geometry, checks, machine)

    def compile(self, key: tuple[Any, ...]) -> Program:
        with gc_paused():  # until the IR has been dropped
            program = key[0].program(self.specialise(key))
        for stale in list(self.programs)[: -_MAX_PROGRAMS + 1] if len(self.programs) >= _MAX_PROGRAMS else ():
            self.programs.pop(stale, None)
        return self.programs.setdefault(key, program)


def _geometry(layout: int | Cube | Geometry, target: Target) -> Geometry:
    if isinstance(layout, Geometry):
        return layout
    return Geometry((target.forall_units, 1, 1), layout) if isinstance(layout, int) else Geometry(layout)


def _with_variable_sizes(geometry: Geometry, scalars: list[Any], symbols: Symbols) -> Geometry:
    """A launch for one range of a size has no cubes outside it."""
    scalars[TOTAL_PARAMETER] *= symbols.condition
    return dataclasses.replace(geometry, variable=tuple(k for k, each in enumerate(scalars) if type(each) is Size))


class Launcher:
    """A kernel with its launch size. Call it with the kernel's arguments."""

    __slots__ = ("_kernel", "_layout", "_metadata", "_scalars")

    def __init__(self, kernel: Kernel, layout: int | Cube | Geometry, scalars: list[Any]) -> None:
        self._kernel = kernel
        self._layout = layout  # the rank of a `forall`, the cube's size, or the geometry of tiles or a part
        self._scalars = scalars
        self._metadata: metadata.LaunchMetadata | None = None

    def _bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any], scalars: list[Any], arrays: list[Any]
    ) -> list[Argument]:
        definition, args = self._kernel._definition, (*self._kernel._bound, *args) if self._kernel._bound else args
        binders: Any = definition.binders
        if keywords or len(args) != definition.arity:
            binders, args = definition.bind(args, keywords)
        signature = []
        for bind, value in zip(binders, args):  # noqa: B905 - `strict` costs time here
            signature.append(bind(value, scalars, arrays))
        return signature

    def _parts(self, queue: Queue, arrays: list[Any]) -> list[Launcher]:
        """Launchers for ranges of its cubes, if all of them would take too long for one submission."""
        work, (token, cubes, *shape) = metadata.for_launch(self._metadata, arrays, is_direct=False), self._scalars
        most, whole = highest(cubes), Geometry(self._layout) if isinstance(self._layout, tuple) else self._layout
        if isinstance(whole, int) or whole.is_part or (step := queue.pace.cubes_at_once(work, most)) >= most:
            return []
        parts, flops, traffic = [], highest(work.flops) // most, highest(work.bytes) // most
        for first in range(0, most, step):
            count = minimum(step, maximum(0, cubes - first))
            part = Launcher(self._kernel, dataclasses.replace(whole, is_part=True), [token, count, *shape, first])
            part._metadata = work._replace(flops=flops * count, bytes=traffic * count)
            parts.append(part)
        return parts

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        definition, scalars = self._kernel._definition, self._scalars.copy()
        arrays: list[Any] = []
        signature = self._bind(args, keywords, scalars, arrays)
        stream: Any = None
        has_host_arrays = False
        for array in arrays:
            if type(array) is HostArgument:
                has_host_arrays = True
            elif array._stream is not stream:
                stream = (
                    array._stream if stream is None else transfers.refuse_mixed(definition.name, stream, array._stream)
                )
        if stream is None:
            stream = queue_of(None)
        elif (current := chosen_device()) is not None and current._queue.audits and not stream.queue.audits:
            definition.warn_unwatched(stream.queue)
        if (stated := self._metadata) is not None and (parts := self._parts(stream.queue, arrays)):
            for part in parts:
                part(*args, **keywords)
            return

        outside = definition.outside
        if outside is None or not outside[0].is_current():
            outside = definition.look_outside()
        layout = self._layout
        if type(layout) is TileGeometry:
            layout = tiles.aligned(layout, arrays)
        if (symbols := planning.get()) is not None:
            layout = _with_variable_sizes(_geometry(layout, stream.queue.target), scalars, symbols)
        key = (stream.queue, layout, outside[1], *signature)
        program = definition.programs.get(key) or definition.compile(key)

        if len(program.writes) > 1 or has_host_arrays:
            transfers.require_distinct(definition.name, [arrays[argument] for _, argument in program.writes])
        cubes = -(-scalars[1] // program.shader.units) if type(self._layout) is int else scalars[1]
        if not (cubes if symbols is None else highest(cubes)) or not program.shader.bindings:
            return
        operands = transfers.copy_in(stream, program, arrays) if has_host_arrays else arrays
        for argument, size in program.vectors:
            operands[argument]._require_whole_vectors(definition.name, size)
        finish = None
        for array in arrays:
            if type(array) is not HostArgument and array._wants_gradient():
                if program.derivatives is None:
                    program.derivatives = Derivatives(definition.specialise(key), len(arrays), len(scalars))
                launch = Launch(program.derivatives, stream, scalars.copy(), cubes)
                finish = array._record_launch(launch, operands, program.arrays, [k for _, k in program.writes])
                break
        if stream is not stream.queue or stated is not None or metadata.are_wanted():
            scalars.append(metadata.for_launch(stated, [operands[k] for k in program.arrays], stream is stream.queue))
        transfers.dispatch(definition.name, stream, program, operands, scalars, cubes, finish)
        if has_host_arrays:
            transfers.copy_back(stream, program, arrays, operands)
        elif program.is_direct and symbols is None and cubes >= _MANY_CUBES:
            stream.submit_soon()

    @overload
    def emit(self, target: Literal["spirv"], /, *args: Any, **keywords: Any) -> bytes: ...
    @overload
    def emit(self, target: Literal["wgsl", "msl"], /, *args: Any, **keywords: Any) -> str: ...
    @overload
    def emit(self, target: str, /, *args: Any, **keywords: Any) -> str | bytes: ...
    def emit(self, target: str, /, *args: Any, **keywords: Any) -> str | bytes:
        """The shader for these arguments: "wgsl" or "msl" text, or "spirv" bytes. Needs no GPU."""
        code = emit_shader(self, target, args, keywords)
        return code if target == "spirv" else code.decode()

    def emit_backward(self, target: str, /, *args: Any, **keywords: Any) -> str | bytes:
        """As `emit`, the shader of the backward pass: for the arguments that require a gradient, or else for all."""
        code = emit_shader(self, target, args, keywords, is_backward=True)
        return code if target == "spirv" else code.decode()


def emit_shader(
    launcher: Launcher,
    language: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    profile: str | None = None,
    is_backward: bool = False,
) -> bytes:
    if language not in EMIT_TARGETS:
        raise LaunchError(f"there is no target {language!r}. Use one of {', '.join(EMIT_TARGETS)}.")
    definition, target, limits = launcher._kernel._definition, EMIT_TARGETS[language], None
    if profile is not None:
        guaranteed = find_profile(profile)
        target, limits = guaranteed.restricted(target), guaranteed.limits
    checks = Checks.PYTHON if definition.checked else Checks.NONE
    arrays: list[Any] = []
    signature = launcher._bind(args, keywords, scalars := launcher._scalars.copy(), arrays)
    geometry, machine = _geometry(launcher._layout, target), None
    if isinstance(geometry, TileGeometry):
        geometry, machine = tiles.aligned(geometry, arrays), tiles.machine_of_profile(profile or "portable")
    source = Specialisation(definition.function, signature, geometry, checks, machine)
    shader = build_shader((backward_kernel(source, arrays, scalars) if is_backward else source).module, target)
    if limits is not None:
        require_support(shader, f"the {profile} profile", target.features, limits)
    if missing := [FEATURES[feature] for feature in shader.features if feature not in target.features]:
        raise DeviceError(f"kernel `{shader.name}` needs {' and '.join(missing)}, which {language} lacks")
    return shader.code


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, checked: bool = True) -> Any:
    """Make a function a GPU kernel. `checked=False` drops the bounds checks."""

    def decorate(python: Callable[..., Any], depth: int = 1) -> Kernel:
        return Kernel(Function(python, sys._getframe(depth).f_locals), checked)

    return decorate if function is None else decorate(function, depth=2)
