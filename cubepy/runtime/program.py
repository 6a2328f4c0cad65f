"""A kernel compiled for one device and one set of argument types."""

from __future__ import annotations

import logging
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.backends.shader import Shader
from cubepy.dsl.captures import Captures
from cubepy.dsl.collector import collector_paused
from cubepy.dsl.frontend import compile_kernel
from cubepy.dsl.function import Function
from cubepy.dsl.ir.nodes import REPORT_ARGUMENT, SPILL_ARGUMENT, Geometry, Site
from cubepy.dsl.signature import Argument, Checks, ConstArgument, StructArgument
from cubepy.dsl.target import FEATURES
from cubepy.errors import DeviceError, LaunchError
from cubepy.runtime import cache
from cubepy.runtime.compiling import Compilation

if TYPE_CHECKING:
    from cubepy.runtime.queue import Queue

_FORMATS = {"i32": "i", "u32": "I", "f32": "f", "i64": "q", "u64": "Q", "f64": "d"}
_log = logging.getLogger("cubepy")


class Sender(NamedTuple):
    """What is needed to read a program's reports. Not the program, whose pipeline is large."""

    sites: tuple[Site, ...]
    is_direct: bool


class Program:
    def __init__(
        self, shader: Shader, pipeline: Any, compilation: Compilation | None = None, is_direct: bool = True
    ) -> None:
        self.is_direct = is_direct  # whether it is a user's own kernel, and not an op's
        self.shader = shader
        self.pipeline = pipeline  # None until it has been awaited, or if the kernel touches no memory
        self._compilation = compilation
        arguments = [binding for binding in shader.bindings if binding.argument >= 0]
        # The launch's arrays that it binds, in order; then the positions among those that it reads only and writes.
        self.arrays = tuple(binding.argument for binding in arguments)
        self.reads = tuple((k, b.argument) for k, b in enumerate(arguments) if not b.written)
        self.writes = tuple((k, b.argument) for k, b in enumerate(arguments) if b.written)
        self.vectors = tuple((b.argument, b.vector_bytes) for b in arguments if b.vector_bytes)
        self.reports = any(binding.argument == REPORT_ARGUMENT for binding in shader.bindings)
        self.spills = any(binding.argument == SPILL_ARGUMENT for binding in shader.bindings)
        self.prints = any(site.kind == "print" for site in shader.sites)
        self.sender = Sender(shader.sites, is_direct)
        self.pack = _packer(shader)

    def awaited_pipeline(self) -> Any:
        if (compilation := self._compilation) is not None:
            self.pipeline, self._compilation = compilation.pipeline(), None
        return self.pipeline


def _packer(shader: Shader) -> Callable[[Sequence[Any]], bytes]:
    pack = struct.Struct("<" + "".join(_FORMATS[dtype] for _, dtype in shader.scalars)).pack
    if not shader.scalars:
        return lambda scalars: b""
    pick = operator.itemgetter(*(index for index, _ in shader.scalars))
    if len(shader.scalars) == 1:
        return lambda scalars: pack(pick(scalars))
    return lambda scalars: pack(*pick(scalars))


def _describe(argument: Argument, captures: Captures) -> str:
    if isinstance(argument, ConstArgument):
        return f"const {captures.describe(argument.value)}"
    if isinstance(argument, StructArgument):
        return f"{captures.describe(argument.cls)}({','.join(_describe(item, captures) for item in argument.items)})"
    return repr(argument)


def compile_program(
    queue: Queue, function: Function, arguments: Sequence[Argument], geometry: Geometry, checks: Checks
) -> Program:
    """From the disk cache if it is there, and then nothing is parsed, lowered or emitted."""
    driver, captures = queue.driver, Captures()
    described = [captures.describe(function), *(_describe(argument, captures) for argument in arguments)]
    key = cache.key_for(repr((described, geometry, checks, driver.target, driver.identity)))
    path = cache.path_for(key)
    cached = cache.load(path)
    if cached is None:
        _log.debug("compiling %s for %s", function._name, queue.label)
    with collector_paused():  # until the IR has been dropped
        shader, saved = cached or (driver.build(compile_kernel(function, arguments, geometry, checks, captures)), b"")
    require_support(shader, queue.label, driver.target.features, driver.limits)

    def make_pipeline() -> Any:
        pipeline, driver_data = queue.compile(shader, saved) if shader.bindings else (None, b"")
        if cached is None:
            cache.store(path, shader, driver_data)
        return pipeline

    if driver.compiles_in_parallel and shader.bindings:
        return Program(shader, None, Compilation(make_pipeline), not function._is_library)
    return Program(shader, make_pipeline(), None, not function._is_library)


def require_support(shader: Shader, device: str, features: Sequence[str], limits: Limits) -> None:
    kernel = f"kernel `{shader.name}`"
    if missing := [FEATURES[feature] for feature in shader.features if feature not in features]:
        raise DeviceError(
            f"{kernel} needs {' and '.join(missing)}, which {device} lacks. `device.features` lists what it has."
        )
    for need, limit, what in (
        (shader.units, limits.max_units, "units in a cube"),
        (shader.shared_bytes, limits.max_shared_bytes, "bytes of shared memory"),
        (len(shader.bindings), limits.max_buffers, "buffers (its arrays, and one for checks)"),
    ):
        if need > limit:
            raise LaunchError(f"{kernel} needs {need:,} {what}, and {device} allows {limit:,}")
    offered = {
        fragment
        for m, n, k, total in limits.fragments
        for fragment in (("a", "f16", m, k), ("b", "f16", k, n), ("sum", total, m, n))
    }
    if not offered.issuperset(shader.fragments) or not set(limits.fragments).issuperset(shader.products):
        shapes = ", ".join(f"{m}x{n}x{k} into {total}" for m, n, k, total in limits.fragments)
        raise DeviceError(
            f"{kernel} uses a fragment size that {device} lacks. It has (rows x columns x depth) {shapes}."
        )
    if shader.fragments and limits.plane_size and shader.units % limits.plane_size:
        raise LaunchError(
            f"{kernel} uses fragments, so its cube size must be a multiple of {limits.plane_size}, not {shader.units}"
        )
