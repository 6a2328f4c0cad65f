"""The device that export plans on. It is a profile and nothing more: it runs nothing, and compiles for every player."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import re

from cubepy.backends import msl
from cubepy.backends.cpu.driver import CpuDriver
from cubepy.backends.cpu.encoding import without_locations
from cubepy.backends.shader import Shader, build_shader
from cubepy.deploy.format.contents import FEATURES, OVERFLOW, PLACEHOLDERS, Code, Fault, Kernel
from cubepy.dsl.ir import Instruction, Module, Op, Rewriter, Value
from cubepy.dsl.ir.nodes import SPILL_ARGUMENT, Field, Site
from cubepy.dsl.types import SCALAR_TYPES, HostArray, widened
from cubepy.errors import ExportError
from cubepy.runtime.device import DEFAULT_TASKS_MAX, Device
from cubepy.runtime.launch.kernel import EMIT_TARGETS
from cubepy.runtime.profiles import Profile, find_profile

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


class _PlanningDriver(CpuDriver):
    """Its memory holds the constants that a model uploads. A shader's code is that of all the languages, as JSON."""

    is_host = False  # so that tensor ops take their kernels' form
    identity = "bundle"

    def __init__(self, profile: Profile) -> None:
        super().__init__(debug=False)
        targets = {**EMIT_TARGETS, "numpy": CpuDriver.target}
        self._targets = {language: profile.restricted(target) for language, target in targets.items()}
        self.target, self.limits = dataclasses.replace(self._targets["spirv"], language="bundle"), profile.limits

    def write(self, allocation: HostArray, data: HostArray) -> None:
        allocation[data.size :] = 0  # or a block's earlier contents would reach the file
        super().write(allocation, data)

    def build(self, module: Module) -> Shader:
        first = build_shader(module, self._targets["spirv"])
        if not first.code:  # it needs a feature that the profile lacks, which the runtime will name
            return first
        if any(site.kind == "print" for site in first.sites):
            raise ExportError(f"kernel `{first.name}` prints, which a bundle cannot do. Remove the print.")
        codes = {"spirv": Code.of("main", first.code)}
        for language in ("wgsl", "msl", "numpy"):
            source = _WithoutIdleScalars(module, first).run() if language == "numpy" else module
            shader = build_shader(source, self._targets[language])
            if (shader.bindings, shader.scalars) == (first.bindings, first.scalars):
                code = without_locations(shader.code) if language == "numpy" else shader.code
                codes[language] = Code.of(msl.entry_point(first.name) if language == "msl" else "main", code)
            elif language != "numpy":
                raise ExportError(f"kernel `{first.name}` uses other arguments in {language} than in spirv")
        listed = {language: (*code[:2], base64.b64encode(code.deflated).decode()) for language, code in codes.items()}
        return dataclasses.replace(first, code=json.dumps(listed).encode())

    def compile(self, shader: Shader, saved: bytes) -> tuple[Kernel, bytes]:  # type: ignore[override]
        spills = any(binding.argument == SPILL_ARGUMENT for binding in shader.bindings)
        listed = json.loads(shader.code)
        kernel = Kernel(
            shader.name,
            tuple(feature for feature in FEATURES if feature in shader.features),
            shader.units,
            shader.shared_bytes,
            0 if spills else 4 * len(shader.scalars),
            tuple(binding.written for binding in shader.bindings),
            tuple(map(_fault, shader.sites)),
            {language: Code(entry, size, base64.b64decode(text)) for language, (entry, size, text) in listed.items()},
        )
        return kernel, b""


def _fault(site: Site) -> Fault:
    def placeholder(field: Field) -> str:
        return PLACEHOLDERS.get(field.dtype) or PLACEHOLDERS[widened(SCALAR_TYPES[field.dtype]).name]

    pieces = (_CONTROLS.sub("\ufffd", p) if isinstance(p, str) else placeholder(p) for p in site.pieces)
    message = "".join(pieces).encode(errors="replace").decode()
    return Fault("assert", OVERFLOW + message) if site.kind == "range" else Fault(site.kind, message)


@functools.cache
def planning_device(profile: str) -> Device:
    """Its pipelines are the bundle's kernels."""
    device = Device("bundle", profile, _PlanningDriver(find_profile(profile)), DEFAULT_TASKS_MAX, None, False)
    device._queue.label = f"the {profile} profile"
    return device
