"""Reads the interface of a SPIR-V module. It is no validator, and drivers assume that a module is valid."""

from __future__ import annotations

import math
import struct
from collections import defaultdict

from cubepy.backends.raw import SCALARS_RULE, RawBuffer, RawInterface, choose_entry_point, in_binding_order
from cubepy.backends.spirv.spec import (
    MAGIC,
    VERSION_1_3,
    Capability,
    Decoration,
    ExecutionMode,
    ExecutionModel,
    Opcode,
    StorageClass,
)
from cubepy.errors import CompileError

_HEADER_WORDS = 5
_FEATURES: dict[int, str | None] = {
    Capability.Shader: None,
    Capability.Matrix: None,
    Capability.Float16: "f16",
    Capability.StorageBuffer16BitAccess: "f16",
    Capability.Float64: "f64",
    Capability.Int64: "i64",
    Capability.VulkanMemoryModel: "fragments",
    Capability.CooperativeMatrixKHR: "fragments",
    Capability.AtomicFloat32AddEXT: "float_atomics",
    **{capability: "planes" for capability in Capability if capability.name.startswith("GroupNonUniform")},
}
Words = tuple[int, ...]


def reflect(code: bytes, entry_point: str | None) -> RawInterface:
    if code[:4] != struct.pack("<I", MAGIC):
        raise CompileError("these bytes are not SPIR-V. Pass WGSL as a str, and compile GLSL to SPIR-V first.")
    try:
        return _Module(struct.unpack(f"<{len(code) // 4}I", code)).interface(entry_point)
    except (struct.error, LookupError, ValueError):
        raise CompileError("the SPIR-V is truncated or damaged") from None


def _string(words: Words) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


class _Module:
    def __init__(self, words: Words) -> None:
        if words[1] > VERSION_1_3:
            raise CompileError("the SPIR-V is newer than 1.3. Compile it for Vulkan 1.1.")
        self.operands: dict[int, list[Words]] = defaultdict(list)  # by opcode
        at, opcode = _HEADER_WORDS, 0
        while at < len(words):
            length, opcode = words[at] >> 16, words[at] & 0xFFFF
            if not 0 < length <= len(words) - at:
                raise ValueError
            self.operands[opcode].append(words[at + 1 : at + length])
            at += length
        if opcode != Opcode.FunctionEnd:
            raise ValueError
        kinds = [kind for kind in Opcode if kind.name.startswith("Type")]
        self.types = {each[0]: (kind, each[1:]) for kind in kinds for each in self.operands[kind]}
        self.decorations = {each[:2]: each[2:] for each in self.operands[Opcode.Decorate]}
        self.member_decorations = {each[:3]: each[3:] for each in self.operands[Opcode.MemberDecorate]}

    def interface(self, entry_point: str | None) -> RawInterface:
        kernels = {_string(e[2:]): e[1] for e in self.operands[Opcode.EntryPoint] if e[0] == ExecutionModel.GLCompute}
        chosen = choose_entry_point(kernels, entry_point)
        sizes = [
            m[2:] for m in self.operands[Opcode.ExecutionMode] if m[:2] == (kernels[chosen], ExecutionMode.LocalSize)
        ]
        buffers: dict[int, RawBuffer] = {}
        scalars: tuple[tuple[str, str], ...] = ()
        for pointer, variable, storage, *_ in self.operands[Opcode.Variable]:
            block = self.types[pointer][1][1]
            if storage == StorageClass.PushConstant:
                scalars = self.scalars(block)
            elif (variable, Decoration.Binding) in self.decorations:
                (binding,) = self.decorations[variable, Decoration.Binding]
                buffer = self.buffer(variable, storage, block, binding)
                # GLSL may give one binding several views.
                buffers[binding] = (
                    RawBuffer(buffer.written or buffers[binding].written, None) if binding in buffers else buffer
                )
        units, rows = (math.prod(sizes[0]), math.prod(sizes[0][1:])) if sizes else (None, 1)
        return RawInterface(chosen, units, in_binding_order(buffers), scalars, self.features(), rows)

    def features(self) -> tuple[str, ...]:
        used = [capability for (capability,) in self.operands[Opcode.Capability]]
        if unknown := [capability for capability in used if capability not in _FEATURES]:
            raise CompileError(f"the SPIR-V needs capability {unknown[0]}, which cubepy's devices do not turn on")
        return tuple(dict.fromkeys(filter(None, map(_FEATURES.get, used))))

    def buffer(self, variable: int, storage: int, block: int, binding: int) -> RawBuffer:
        is_storage = storage == StorageClass.StorageBuffer or (block, Decoration.BufferBlock) in self.decorations
        if (
            not is_storage
            or self.types[block][0] is not Opcode.TypeStruct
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
        names = {each[1]: _string(each[2:]) for each in self.operands[Opcode.MemberName] if each[0] == block}
        scalars = []
        for k, member in enumerate(self.types[block][1]):
            dtype = self.dtype(member)
            if dtype not in ("f32", "i32", "u32") or self.member_decorations[block, k, Decoration.Offset] != (4 * k,):
                raise CompileError(f"{SCALARS_RULE}, and member {k} of the push constants is not one")
            scalars.append((names.get(k) or f"scalar {k}", dtype))
        return tuple(scalars)

    def kind(self, type_id: int) -> Opcode | None:
        return self.types[type_id][0] if type_id in self.types else None

    def dtype(self, type_id: int) -> str | None:
        match self.types.get(type_id):
            case (Opcode.TypeFloat, (bits,)):
                return f"f{bits}"
            case (Opcode.TypeInt, (bits, is_signed)):
                return f"{'i' if is_signed else 'u'}{bits}"
        return None
