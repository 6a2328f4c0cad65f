"""A SPIR-V module under construction: ids, sections, and types and constants declared once."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from cubepy.backends.spirv.spec import (
    MAGIC,
    VERSION_1_3,
    Capability,
    CooperativeMatrixUse,
    FPEncoding,
    Opcode,
    Scope,
    StorageClass,
)
from cubepy.dsl.types import BF16, F16, F64, U32, FragmentType, Number, ScalarType, Type, VectorType, to_storage

# In the order that the specification gives them.
_SECTIONS = ("capabilities", "extensions", "imports", "header", "names", "decorations", "globals", "prologue", "code")

_EXTENSIONS = {
    Capability.SignedZeroInfNanPreserve: "SPV_KHR_float_controls",
    Capability.RoundingModeRTE: "SPV_KHR_float_controls",
    Capability.VulkanMemoryModel: "SPV_KHR_vulkan_memory_model",
    Capability.CooperativeMatrixKHR: "SPV_KHR_cooperative_matrix",
    Capability.BFloat16TypeKHR: "SPV_KHR_bfloat16",
    Capability.BFloat16CooperativeMatrixKHR: "SPV_KHR_bfloat16",
    Capability.DotProductInput4x8BitPacked: "SPV_KHR_integer_dot_product",
    Capability.DotProduct: "SPV_KHR_integer_dot_product",
    Capability.AtomicFloat32AddEXT: "SPV_EXT_shader_atomic_float_add",
}
_USES = {
    "a": CooperativeMatrixUse.MatrixAKHR,
    "b": CooperativeMatrixUse.MatrixBKHR,
    "sum": CooperativeMatrixUse.MatrixAccumulatorKHR,
}


def string(text: str) -> tuple[int, ...]:
    data = text[:200].encode(errors="replace").replace(b"\0", b"") + b"\0"
    data += bytes(-len(data) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


class Assembler:
    def __init__(self) -> None:
        self.sections: dict[str, list[int]] = {name: [] for name in _SECTIONS}
        self.capabilities: set[Capability] = set()
        self.float_widths: set[int] = set()
        self._declared: dict[Any, int] = {}
        self._ids = 0

    def new_id(self) -> int:
        self._ids += 1
        return self._ids

    def add(self, section: str, opcode: Opcode, *operands: int) -> None:
        self.sections[section] += ((len(operands) + 1) << 16 | opcode, *operands)

    def do(self, opcode: Opcode, *operands: int) -> None:
        self.add("code", opcode, *operands)

    def compute(self, opcode: Opcode, type_id: int, *operands: int, section: str = "code") -> int:
        result = self.new_id()
        self.add(section, opcode, type_id, result, *operands)
        return result

    def require(self, capability: Capability) -> None:
        if capability not in self.capabilities:
            extension = _EXTENSIONS.get(capability)
            if extension and extension not in map(_EXTENSIONS.get, self.capabilities):
                self.add("extensions", Opcode.Extension, *string(extension))
            self.capabilities.add(capability)
            self.add("capabilities", Opcode.Capability, capability)

    def name(self, target: int, text: str) -> None:
        self.add("names", Opcode.Name, target, *string(text))

    def decorate(self, target: int, *operands: int) -> None:
        self.add("decorations", Opcode.Decorate, target, *operands)

    def fresh_type(self, opcode: Opcode, *operands: int) -> int:
        """A type of its own, which can be decorated without touching another."""
        result = self.new_id()
        self.add("globals", opcode, result, *operands)
        return result

    def shared_type(self, opcode: Opcode, *operands: int) -> int:
        if (opcode, operands) not in self._declared:
            self._declared[opcode, operands] = self.fresh_type(opcode, *operands)
        return self._declared[opcode, operands]

    def pointer(self, storage: StorageClass, pointee: int) -> int:
        return self.shared_type(Opcode.TypePointer, storage, pointee)

    def type(self, type_: Type) -> int:
        if type_ not in self._declared:
            self._declared[type_] = self._declare(type_)
        return self._declared[type_]

    def _declare(self, type_: Type) -> int:
        if isinstance(type_, VectorType):
            return self.fresh_type(Opcode.TypeVector, self.type(type_.element), type_.lanes)
        if isinstance(type_, FragmentType):
            self.require(Capability.CooperativeMatrixKHR)
            if type_.element is BF16:
                self.require(Capability.BFloat16CooperativeMatrixKHR)
            shape = map(self.word, (Scope.Subgroup, type_.rows, type_.columns, _USES[type_.role]))
            return self.fresh_type(Opcode.TypeCooperativeMatrixKHR, self.type(type_.element), *shape)
        assert isinstance(type_, ScalarType)
        if type_.is_bool:
            return self.fresh_type(Opcode.TypeBool)
        if type_ is BF16:  # which float controls do not cover
            self.require(Capability.BFloat16TypeKHR)
            return self.fresh_type(Opcode.TypeFloat, type_.bits, FPEncoding.BFloat16KHR)
        if type_.size != 4:
            self.require({F16: Capability.Float16, F64: Capability.Float64}.get(type_, Capability.Int64))
        if type_.is_float:
            self.float_widths.add(type_.bits)
            return self.fresh_type(Opcode.TypeFloat, type_.bits)
        return self.fresh_type(Opcode.TypeInt, type_.bits, type_.is_signed)

    def constant(self, type_: ScalarType, value: Number) -> int:
        data = to_storage(np.array(value, type_.dtype.newbyteorder("<")), type_).tobytes().ljust(4, b"\0")
        if (type_, data) not in self._declared:
            if type_.is_bool:
                opcode, words = Opcode.ConstantTrue if value else Opcode.ConstantFalse, ()
            else:
                opcode, words = Opcode.Constant, struct.unpack(f"<{len(data) // 4}I", data)
            self._declared[type_, data] = self.compute(opcode, self.type(type_), *words, section="globals")
        return self._declared[type_, data]

    def word(self, value: int) -> int:
        return self.constant(U32, int(value))

    def finish(self) -> bytes:
        words = [MAGIC, VERSION_1_3, 0, self._ids + 1, 0]
        for section in self.sections.values():
            words += section
        return struct.pack(f"<{len(words)}I", *words)
