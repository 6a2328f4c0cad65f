"""What export plans against: a profile's limits, and kernels compiled for every player."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

from cubepy.backends import msl
from cubepy.backends.cpu.driver import CpuDriver
from cubepy.backends.cpu.encoding import without_locations
from cubepy.backends.shader import Shader, build_shader
from cubepy.deploy.format.contents import FEATURES, OVERFLOW, PLACEHOLDERS, Code, Fault, Kernel
from cubepy.dsl.annotations import Array, u32
from cubepy.dsl.intrinsics import index
from cubepy.dsl.ir import Instruction, Module, Op, Rewriter, Value
from cubepy.dsl.ir.nodes import Field, Site
from cubepy.dsl.types import SCALAR_TYPES, U32, widened
from cubepy.errors import ExportError
from cubepy.runtime import cache
from cubepy.runtime.arrays import Dense
from cubepy.runtime.compiling import Specialisation, require_support
from cubepy.runtime.device import Device
from cubepy.runtime.launch.kernel import EMIT_TARGETS, kernel
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.program import COPY, Program
from cubepy.runtime.replay.capture import Capture, Slot, capturing
from cubepy.runtime.stream import Destination
from cubepy.runtime.watchdog import Pace

_CONTROLS = re.compile(f"[\0{''.join(PLACEHOLDERS.values())}]")


class _WithoutIdleScalars(Rewriter):
    """Lowering for shaders finds scalars that have no effect. `cpu` skips it, and must take the same ones."""

    def __init__(self, module: Module, shader: Shader) -> None:
        super().__init__(module)
        self._read = {number for number, _ in shader.scalars}

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.PARAMETER and old.detail not in self._read:
            return self.build.constant(old.type, 1)
        return super().instruction(old, args)


@kernel(checked=False)
def copy(source: Array[u32], destination: Array[u32]) -> None:
    i = index()
    destination[i] = source[i]


class _Players(Destination):
    """A program's pipeline is its entry in the bundle."""

    def __init__(self, name: str) -> None:
        profile, targets = find_profile(name), {**EMIT_TARGETS, "numpy": CpuDriver.target}
        self._targets = {language: profile.restricted(target) for language, target in targets.items()}
        target = dataclasses.replace(self._targets["spirv"], language="bundle")
        super().__init__(f"the {name} profile", "bundle", target, profile.limits)
        self.pace = Pace(find_profile("mobile").limits.hardware)  # any bundle may be run on a phone

    def _shader(self, source: Specialisation, language: str, spirv: Shader | None = None) -> Shader:
        target = self._targets[language]
        if cached := cache.load(path := source.cache_path(target, self.identity)):
            return cached[0]
        module = _WithoutIdleScalars(source.module, spirv).run() if spirv and language == "numpy" else source.module
        cache.store(path, shader := build_shader(module, target), b"")
        return shader

    def program(self, source: Specialisation) -> Program:
        first = self._shader(source, "spirv")
        require_support(first, self.label, self.target.features, self.limits)
        if (program := Program(first, None, is_direct=source.is_direct)).prints:
            raise ExportError(f"kernel `{first.name}` prints, which a bundle cannot do. Remove the print.")
        codes = {"spirv": Code.of("main", first.code)}
        for language in ("wgsl", "msl", "numpy"):
            shader = self._shader(source, language, first)
            if (shader.bindings, shader.scalars) == (first.bindings, first.scalars):
                code = without_locations(shader.code) if language == "numpy" else shader.code
                codes[language] = Code.of(msl.entry_point(first.name) if language == "msl" else "main", code)
            elif language != "numpy":
                raise ExportError(f"kernel `{first.name}` uses other arguments in {language} than in spirv")
        program.pipeline = Kernel(
            first.name,
            tuple(feature for feature in FEATURES if feature in first.features),
            first.units,
            first.shared_bytes,
            0 if program.spills else 4 * len(first.scalars),
            tuple(binding.written for binding in first.bindings),
            tuple(map(_fault, first.sites)),
            codes,
        )
        return program


def _fault(site: Site) -> Fault:
    def placeholder(field: Field) -> str:
        return PLACEHOLDERS.get(field.dtype) or PLACEHOLDERS[widened(SCALAR_TYPES[field.dtype]).name]

    pieces = (_CONTROLS.sub("\ufffd", p) if isinstance(p, str) else placeholder(p) for p in site.pieces)
    message = "".join(pieces).encode(errors="replace").decode()
    return Fault("assert", OVERFLOW + message) if site.kind == "range" else Fault(site.kind, message)


def launch_copies(capture: Capture) -> None:
    """Turns each copy in its plan into a launch, so that players need only one kind of dispatch."""
    plan = capture.plan
    dispatches, plan.dispatches = plan.dispatches, []
    token = capturing.set(capture)
    try:
        for each in dispatches:
            if each.program is COPY:
                words = -(-each.cubes // 4)
                slots: list[Any] = [Slot(number, plan.sizes[number]) for number in each.buffers]
                copy.forall(words)(*(Dense(capture.queue, slot, U32, (words,)) for slot in slots))
            else:
                plan.dispatches.append(each)
    finally:
        capturing.reset(token)


@functools.cache
def planning_device(profile: str) -> Device:
    """What a model sees as its tensors' device while it is exported."""
    return Device("bundle", profile, _Players(profile))
