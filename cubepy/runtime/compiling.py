"""From a function and its arguments' types to a program for one device."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cubepy.backends.driver import Driver, Limits, fragments_of
from cubepy.backends.shader import Shader, listed
from cubepy.dsl.captures import Captures
from cubepy.dsl.frontend import compile_kernel
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Module
from cubepy.dsl.ir.nodes import Geometry
from cubepy.dsl.signature import Argument, Checks, ConstArgument, StructArgument
from cubepy.dsl.target import FEATURES, Target
from cubepy.dsl.tiles import Machine, lower_tiles
from cubepy.dsl.types import BF16, F16
from cubepy.errors import DeviceError, LaunchError
from cubepy.runtime import cache
from cubepy.runtime.program import Program

_log = logging.getLogger("cubepy")


@functools.cache
def _workers() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "cubepy compiler")


class _Compilation:
    """Lets the driver compile on another thread, while Python goes on to a plan's next kernel."""

    def __init__(self, make_pipeline: Callable[[], Any]) -> None:
        self._make_pipeline = make_pipeline
        self._started: Any = None
        with contextlib.suppress(RuntimeError):  # Python is exiting, or may start no thread
            self._started = _workers().submit(make_pipeline)

    def pipeline(self) -> Any:
        """A failure is raised once, and the next call tries again."""
        if (started := self._started) is None:
            return self._make_pipeline()
        if started.exception() is not None:
            self._started = None
        return started.result()


def _describe(argument: Argument, captures: Captures) -> str:
    if isinstance(argument, ConstArgument):
        return f"const {captures.describe(argument.value)}"
    if isinstance(argument, StructArgument):
        items = ",".join(_describe(item, captures) for item in argument.items)
        return f"{'array of ' * argument.is_array}{captures.describe(argument.cls)}({items})"
    return repr(argument)


class Specialisation:
    """A function with its arguments' types. If its shader is in the disk cache, nothing is parsed or lowered."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Argument],
        geometry: Geometry,
        checks: Checks,
        machine: Machine | None = None,
    ) -> None:
        """A `tiles` launch has a `machine`."""
        self.name, self.is_direct, captures = function._name, not function._is_library, Captures()
        described = [captures.describe(function), *(_describe(argument, captures) for argument in arguments)]
        self._described: tuple[Any, ...] = described, geometry, checks, machine
        self.geometry, self._machine = geometry, machine
        self._parts = function, arguments, geometry, checks, captures

    @functools.cached_property
    def source(self) -> Module:
        """As the front end makes it."""
        _log.debug("compiling %s", self.name)
        return compile_kernel(*self._parts)

    @functools.cached_property
    def module(self) -> Module:
        return self.source if self._machine is None else lower_tiles(self.source, self._machine)

    def cache_path(self, target: Target, identity: str) -> Path:
        return cache.path_for(cache.key_for(repr((*self._described, target, identity))))


def device_program(
    kernel: Specialisation, driver: Driver, label: str, compile: Callable[[Shader, bytes], tuple[Any, bytes]]
) -> Program:
    cached = cache.load(path := kernel.cache_path(driver.target, driver.identity))
    shader, saved = cached or (driver.build(kernel.module), b"")
    require_support(shader, label, driver.target.features, driver.limits)

    def make_pipeline() -> Any:
        pipeline, driver_data = compile(shader, saved) if shader.bindings else (None, b"")
        if cached is None:
            cache.store(path, shader, driver_data)
        return pipeline

    if driver.compiles_in_parallel and shader.bindings:
        return Program(shader, None, _Compilation(make_pipeline).pipeline, kernel.is_direct)
    return Program(shader, make_pipeline(), None, kernel.is_direct)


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
    products = {(dtype.name, shape) for dtype in (F16, BF16) for shape in fragments_of(limits, dtype)}
    offered = {
        fragment
        for dtype, (m, n, k, total) in products
        for fragment in (("a", dtype, m, k), ("b", dtype, k, n), ("sum", total, m, n))
    }
    if not offered.issuperset(shader.fragments) or not products.issuperset(shader.products):
        shapes = listed(limits.fragments)
        if "bf16_fragments" in shader.features:
            shapes += f" for f16, and {listed(limits.bf16_fragments)} for bf16"
        raise DeviceError(
            f"{kernel} uses a fragment size that {device} lacks. It has (rows x columns x depth) {shapes}."
        )
    if shader.fragments and limits.plane_size and shader.units % limits.plane_size:
        raise LaunchError(
            f"{kernel} uses fragments, so its cube size must be a multiple of {limits.plane_size}, not {shader.units}"
        )
