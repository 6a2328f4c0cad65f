"""Reads the interface of a SPIR-V module. It is no validator, and drivers assume that a module is valid."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from cubepy.backends import footprints
from cubepy.backends.raw import (
    SCALARS_RULE,
    WIDE_PLANES,
    RawBuffer,
    RawInterface,
    choose_entry_point,
    float_atomics,
    in_binding_order,
)
from cubepy.backends.spirv.binary import Binary, Words, string
from cubepy.backends.spirv.spec import (
    MAGIC,
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    ExecutionModel,
    Opcode,
    StorageClass,
)
from cubepy.errors import CompileError

_FEATURES: dict[int, str | None] = {
    Capability.Shader: None,
    Capability.Matrix: None,
    Capability.Float16: "f16",
    Capability.StorageBuffer16BitAccess: "f16",
    Capability.Float64: "f64",
    Capability.Int64: "i64",
    Capability.VulkanMemoryModel: "fragments",
    Capability.CooperativeMatrixKHR: "fragments",
    Capability.BFloat16TypeKHR: "bf16_fragments",
    Capability.BFloat16CooperativeMatrixKHR: "bf16_fragments",
    Capability.AtomicFloat32AddEXT: "float_atomics",
    **{capability: "planes" for capability in Capability if capability.name.startswith("GroupNonUniform")},
}
_FRAGMENT_ROLES = ("a", "b", "sum")
# Where the pointer is among the operands of each atomic that takes floats.
_ATOMIC_POINTERS: dict[int, int] = {
    Opcode.AtomicStore: 0,
    Opcode.AtomicLoad: 2,
    Opcode.AtomicExchange: 2,
    Opcode.AtomicFAddEXT: 2,
}


def reflect(code: bytes, entry_point: str | None) -> RawInterface:
    if code[:4] != struct.pack("<I", MAGIC):
        raise CompileError("these bytes are not SPIR-V. Pass WGSL as a str, and compile GLSL to SPIR-V first.")
    try:
        return _Module(code).interface(entry_point)
    except (struct.error, LookupError, TypeError, ValueError, RecursionError):
        raise CompileError("the SPIR-V is truncated or damaged") from None


class _Module(Binary):
    def interface(self, entry_point: str | None) -> RawInterface:
        kernels = {string(e[2:]): e[1] for e in self.operands[Opcode.EntryPoint] if e[0] == ExecutionModel.GLCompute}
        chosen = choose_entry_point(kernels, entry_point)
        reached = self.reached_from(kernels[chosen])
        used = {word for _, operands in reached for word in operands}
        buffers: dict[int, RawBuffer] = {}
        scalars: tuple[tuple[str, str], ...] = ()
        shared = []
        for pointer, variable, storage, *_ in self.operands[Opcode.Variable]:
            block = self.types[pointer][1][1]
            if storage == StorageClass.PushConstant:
                scalars = self.scalars(block)
            elif storage == StorageClass.Workgroup and variable in used:
                shared.append(self.footprint(block))
            elif (variable, Decoration.Binding) in self.decorations:
                (binding,) = self.decorations[variable, Decoration.Binding]
                buffer = self.buffer(variable, storage, block, binding)
                # GLSL may give one binding several views.
                buffers[binding] = (
                    RawBuffer(buffer.written or buffers[binding].written, None) if binding in buffers else buffer
                )
        return RawInterface(
            chosen,
            self.cube(kernels[chosen]),
            in_binding_order(buffers),
            scalars,
            self.features(),
            footprints.end_of(shared),
            tuple(self.fragments()),
            tuple(dict.fromkeys(self.extras(reached))),
        )

    def cube(self, kernel: int) -> tuple[int, ...]:
        """A constant that is marked as the built-in overrides the execution mode."""
        for (target, decoration), values in self.decorations.items():
            if decoration == Decoration.BuiltIn and values == (BuiltIn.WorkgroupSize,):
                return tuple(size or 1 for size in self.constants[target])
        modes = self.operands[Opcode.ExecutionMode]
        return next((mode[2:] for mode in modes if mode[:2] == (kernel, ExecutionMode.LocalSize)), ())

    def fragments(self) -> Iterator[tuple[str, str, int, int]]:
        for _, element, _, *shape in self.operands[Opcode.TypeCooperativeMatrixKHR]:
            rows, columns, role = map(self.constants.get, shape)
            if rows and columns and role is not None:
                yield _FRAGMENT_ROLES[role], str(self.dtype(element)), rows, columns

    def extras(self, instructions: Sequence[tuple[int, Words]]) -> Iterator[str]:
        """What needs a feature of the device, although no capability says so."""
        for opcode, operands in instructions:
            if opcode in _ATOMIC_POINTERS:
                storage, pointee = self.types[self.type_of[operands[_ATOMIC_POINTERS[opcode]]]][1]
                if self.kind(pointee) == Opcode.TypeFloat:
                    yield float_atomics(str(self.dtype(pointee)), storage == StorageClass.Workgroup)
            elif Opcode.GroupNonUniformAllEqual <= opcode <= Opcode.GroupNonUniformBitwiseXor:
                moved = self.type_of[operands[3]] if opcode == Opcode.GroupNonUniformAllEqual else operands[0]
                if self.lane_dtype(moved) in ("f16", "i64", "u64"):
                    yield WIDE_PLANES

    def features(self) -> tuple[str, ...]:
        used = [capability for (capability,) in self.operands[Opcode.Capability]]
        if unknown := [capability for capability in used if capability not in _FEATURES]:
            raise CompileError(f"the SPIR-V needs capability {unknown[0]}, which cubepy's devices do not turn on")
        return tuple(dict.fromkeys(filter(None, map(_FEATURES.get, used))))

    def buffer(self, variable: int, storage: int, block: int, binding: int) -> RawBuffer:
        is_storage = storage == StorageClass.StorageBuffer or (block, Decoration.BufferBlock) in self.decorations
        if (
            not is_storage
            or self.types[block][0] != Opcode.TypeStruct
            or self.decorations[variable, Decoration.DescriptorSet] != (0,)
        ):
            raise CompileError(f"binding {binding} must be a storage buffer in set 0. Scalars go in push constants.")
        members = self.types[block][1]
        is_read_only = (variable, Decoration.NonWritable) in self.decorations or all(
            (block, k, Decoration.NonWritable) in self.member_decorations for k in range(len(members))
        )
        element, has_triples = members[0], False
        while len(members) == 1 and self.kind(element) in (Opcode.TypeRuntimeArray, Opcode.TypeVector):
            element, *lanes = self.types[element][1]
            has_triples = lanes == [3]
        return RawBuffer(not is_read_only, self.dtype(element) if len(members) == 1 else None, has_triples)

    def scalars(self, block: int) -> tuple[tuple[str, str], ...]:
        names = {each[1]: string(each[2:]) for each in self.operands[Opcode.MemberName] if each[0] == block}
        scalars = []
        for k, member in enumerate(self.types[block][1]):
            dtype = self.dtype(member)
            if dtype not in ("f32", "i32", "u32") or self.member_decorations[block, k, Decoration.Offset] != (4 * k,):
                raise CompileError(f"{SCALARS_RULE}, and member {k} of the push constants is not one")
            scalars.append((names.get(k) or f"scalar {k}", dtype))
        return tuple(scalars)
