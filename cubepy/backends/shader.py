"""A compiled kernel: its code, and all that a launch must know to run it."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from cubepy.backends.footprints import end_in_webgpu
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import Memory, Module, Op, Space, instructions
from cubepy.dsl.ir.nodes import Field, Site, buffers, parameters, places, types_in
from cubepy.dsl.ir.opcodes import ARITHMETIC, FRAGMENT_OPS, PLANE_OPS, WRITES
from cubepy.dsl.ir.verifier import verify
from cubepy.dsl.passes.launch import read_variable_sizes, spill_parameters
from cubepy.dsl.passes.pipeline import lower_for_execution, lower_for_shaders
from cubepy.dsl.target import Target
from cubepy.dsl.types import BF16, F32, FragmentType, ScalarType, VectorType, element_of

# Each has `emit(module, target) -> bytes`.
EMITTERS = {
    "spirv": "cubepy.backends.spirv",
    "wgsl": "cubepy.backends.wgsl",
    "msl": "cubepy.backends.msl",
    "numpy": "cubepy.backends.cpu.encoding",
}


class Binding(NamedTuple):
    argument: int  # which array of the launch, or a negative number for one that the runtime adds
    written: bool
    vector_bytes: int = 0  # of its widest access, if that is a vector


class FragmentShape(NamedTuple):
    """A product that the matrix units do: (rows x depth) @ (depth x columns), summed in `total`."""

    rows: int
    columns: int
    depth: int
    total: str


def listed(shapes: Iterable[FragmentShape]) -> str:
    return ", ".join(f"{m}x{n}x{k} into {total}" for m, n, k, total in shapes)


@dataclass(frozen=True)
class Shader:
    name: str
    code: bytes
    units: int
    shared_bytes: int
    bindings: tuple[Binding, ...]
    # The launch's scalars that it reads, in the order in which they are packed, with their dtypes.
    scalars: tuple[tuple[int, str], ...]
    features: tuple[str, ...]
    # Each fragment's role, dtype, rows and columns, and each product with its operands' dtype.
    fragments: tuple[tuple[str, str, int, int], ...] = ()
    products: tuple[tuple[str, FragmentShape], ...] = ()
    sites: tuple[Site, ...] = ()
    entry_point: str = "main"  # another only in a raw kernel
    is_raw: bool = False  # whether it is the user's own code, which none of our passes has guarded
    rows: int = 1  # of units in a cube; more only in a raw kernel

    def metadata(self) -> dict[str, Any]:
        """All but the code, fit for JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "code"}
        fields["sites"] = [
            (s.kind, [p if isinstance(p, str) else (p.dtype, p.spec) for p in s.pieces]) for s in self.sites
        ]
        return fields

    @classmethod
    def restore(cls, metadata: dict[str, Any], code: bytes) -> Shader:
        sites = (
            Site(kind, tuple(p if isinstance(p, str) else Field(*p) for p in pieces))
            for kind, pieces in metadata["sites"]
        )
        return cls(
            name=metadata["name"],
            code=code,
            units=metadata["units"],
            shared_bytes=metadata["shared_bytes"],
            bindings=tuple(Binding(*binding) for binding in metadata["bindings"]),
            scalars=tuple(map(tuple, metadata["scalars"])),
            features=tuple(metadata["features"]),
            fragments=tuple(map(tuple, metadata["fragments"])),
            products=tuple((dtype, FragmentShape(*shape)) for dtype, shape in metadata["products"]),
            sites=tuple(sites),
        )


@gc_paused()
def build_shader(module: Module, target: Target) -> Shader:
    """Lower the front end's IR and emit it. A feature that the target lacks leaves the code empty."""
    module = lower_for_execution(module, target.has_loop_faults)
    vector_bytes = _vector_bytes(module)
    # Without fragments there may be no f16 either, and then nothing to lower them to.
    is_refused = "fragments" not in target.features and "fragments" in features_used(module)
    if target.language != "numpy" and not is_refused:
        module = lower_for_shaders(module, target)
    module = read_variable_sizes(module)
    scalars = parameters(module.body)
    if sum(scalar.type.size for scalar in scalars) > target.parameter_bytes:
        module = spill_parameters(module)
    verify(module)
    used = instructions(module.body)
    written = {i.place for i in used if i.op in WRITES}
    shared = [p for p in places(module.body) if isinstance(p, Memory) and p.space is Space.SHARED]
    fragments = {i.type for i in used if isinstance(i.type, FragmentType)}
    factors = {(cast(FragmentType, i.args[0].type), i.type) for i in used if i.op is Op.FRAGMENT_MMA}
    products = {(a.element.name, FragmentShape(c.rows, c.columns, a.columns, c.element.name)) for a, c in factors}
    features = features_used(module)
    can_emit = set(features) <= set(target.features)
    return Shader(
        name=module.name,
        code=importlib.import_module(EMITTERS[target.language]).emit(module, target) if can_emit else b"",
        units=module.geometry.units,
        shared_bytes=end_in_webgpu(memory.length * _size_in_shared(memory.element) for memory in shared),
        bindings=tuple(
            Binding(m.argument, m in written, vector_bytes.get(m.argument, 0)) for m in buffers(module.body)
        ),
        scalars=tuple((scalar.detail, scalar.type.name) for scalar in scalars),
        features=features,
        fragments=tuple(sorted((f.role, f.element.name, f.rows, f.columns) for f in fragments)),
        products=tuple(sorted(products)),
        sites=tuple(module.sites),
    )


def _vector_bytes(module: Module) -> dict[int, int]:
    widest: dict[int, int] = {}
    for access in instructions(module.body):
        if access.op in (Op.LOAD, Op.STORE) and access.place.space is Space.BUFFER:
            moved = access.type if access.op is Op.LOAD else access.args[-1].type
            if isinstance(moved, VectorType):
                widest[access.place.argument] = max(moved.size, widest.get(access.place.argument, 0))
    return widest


def _size_in_shared(cell: Any) -> int:
    return 4 if isinstance(cell, ScalarType) and cell.is_bool else int(cell.size)


def features_used(module: Module) -> tuple[str, ...]:
    used = instructions(module.body)
    by_type = {"f16": "f16", "f64": "f64", "i64": "i64", "u64": "i64"}
    features = {by_type.get(element_of(type_).name) for type_ in types_in(used)}
    for instruction in used:
        if (op := instruction.op) in ARITHMETIC:
            continue
        if op in PLANE_OPS or (op is Op.POSITION and instruction.detail in ("plane", "plane_size", "lane")):
            features.add("planes")
        elif op in FRAGMENT_OPS:
            features.add("fragments")
            if isinstance(instruction.type, FragmentType) and instruction.type.element is BF16:
                features.add("bf16_fragments")
        elif op is Op.ATOMIC and instruction.type is F32:
            features.add("float_atomics")
    return tuple(sorted(feature for feature in features if feature))
