"""A SPIR-V module that someone else wrote, indexed by opcode and by id."""

from __future__ import annotations

import operator
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cubepy.backends import footprints
from cubepy.backends.spirv.spec import GLSL, VERSION_1_3, FPEncoding, Opcode
from cubepy.errors import CompileError

Words = tuple[int, ...]

_HEADER_WORDS = 5
_TYPES = {opcode for opcode in Opcode if opcode.name.startswith("Type")}
_SCALAR_CONSTANTS = (Opcode.Constant, Opcode.SpecConstant)
_COMPOSITE_CONSTANTS = (Opcode.ConstantComposite, Opcode.SpecConstantComposite)
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Opcode.IAdd: operator.add,
    Opcode.ISub: operator.sub,
    Opcode.IMul: operator.mul,
    Opcode.UDiv: operator.floordiv,
    Opcode.SDiv: operator.floordiv,
    Opcode.ShiftLeftLogical: lambda value, count: value << count % 32,
    Opcode.ShiftRightLogical: operator.rshift,
    Opcode.ShiftRightArithmetic: operator.rshift,
}


def string(words: Words) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


class Binary:
    """It checks little, so damage raises built-in errors, here or later."""

    def __init__(self, code: bytes) -> None:
        words = struct.unpack(f"<{len(code) // 4}I", code)
        if words[1] > VERSION_1_3:
            raise CompileError("the SPIR-V is newer than 1.3. Compile it for Vulkan 1.1.")
        self.operands: dict[int, list[Words]] = defaultdict(list)  # by opcode
        self.types: dict[int, tuple[int, Words]] = {}
        self.type_of: dict[int, int] = {}
        self.constants: dict[int, Any] = {}  # unsigned integers and tuples of them, as they are unless specialized
        self._functions: dict[int, list[tuple[int, Words]]] = {}
        at, opcode, body = _HEADER_WORDS, 0, None
        while at < len(words):
            length, opcode = words[at] >> 16, words[at] & 0xFFFF
            if not 0 < length <= len(words) - at:
                raise ValueError
            operands, at = words[at + 1 : at + length], at + length
            self._note(opcode, operands)
            if opcode == Opcode.Function:
                body = self._functions.setdefault(operands[1], [])
            elif body is not None and opcode != Opcode.Line:
                body.append((opcode, operands))
        if opcode != Opcode.FunctionEnd:
            raise ValueError
        self.decorations = {each[:2]: each[2:] for each in self.operands[Opcode.Decorate]}
        self.member_decorations = {each[:3]: each[3:] for each in self.operands[Opcode.MemberDecorate]}

    def has_signed_max(self) -> bool:
        glsl = {each[0] for each in self.operands[Opcode.ExtInstImport] if string(each[1:]) == "GLSL.std.450"}
        return any(each[2] in glsl and each[3] in (GLSL.SMax, GLSL.SClamp) for each in self.operands[Opcode.ExtInst])

    def _note(self, opcode: int, operands: Words) -> None:
        self.operands[opcode].append(operands)
        if opcode in _TYPES:
            self.types[operands[0]] = opcode, operands[1:]
        elif len(operands) > 1 and operands[0] in self.types:
            self.type_of[operands[1]] = operands[0]
        if opcode in _SCALAR_CONSTANTS:
            self.constants[operands[1]] = operands[2]
        elif opcode in _COMPOSITE_CONSTANTS:
            self.constants[operands[1]] = tuple(map(self.constants.get, operands[2:]))
        elif opcode == Opcode.SpecConstantOp and len(operands) == 5:
            self.constants[operands[1]] = self._evaluated(*operands[2:])

    def _evaluated(self, operation: int, first: int, second: int) -> Any:
        left, right = self.constants.get(first), self.constants.get(second)
        if operation == Opcode.CompositeExtract and isinstance(left, tuple):
            return left[second]
        if operation in _ARITHMETIC and isinstance(left, int) and isinstance(right, int):
            is_undefined = not right and operation in (Opcode.UDiv, Opcode.SDiv)
            return None if is_undefined else _ARITHMETIC[operation](left, right) & 0xFFFF_FFFF
        return None

    def reached_from(self, function: int) -> list[tuple[int, Words]]:
        """The opcodes and operands of a function, and of all that it calls."""
        functions = [function]
        for each in functions:
            called = {operands[2] for opcode, operands in self._functions[each] if opcode == Opcode.FunctionCall}
            functions += called.difference(functions)
        return [instruction for each in functions for instruction in self._functions[each]]

    def kind(self, type_id: int) -> int | None:
        return self.types[type_id][0] if type_id in self.types else None

    def dtype(self, type_id: int) -> str | None:
        match self.types.get(type_id):
            case (Opcode.TypeFloat, (bits,)):
                return f"f{bits}"
            case (Opcode.TypeFloat, (16, FPEncoding.BFloat16KHR)):
                return "bf16"
            case (Opcode.TypeInt, (bits, is_signed)):
                return f"{'i' if is_signed else 'u'}{bits}"
        return None

    def lane_dtype(self, type_id: int) -> str | None:
        return self.dtype(self.types[type_id][1][0] if self.kind(type_id) == Opcode.TypeVector else type_id)

    def footprint(self, type_id: int) -> footprints.Footprint:
        """An array whose length takes more than arithmetic to find counts as one element."""
        match self.types[type_id]:
            case (Opcode.TypeFloat | Opcode.TypeInt, (bits, *_)):
                return footprints.of_vector(max(bits // 8, 1))
            case (Opcode.TypeVector, (lane, lanes)):
                return footprints.of_vector(self.footprint(lane).size, max(lanes, 1))
            case (Opcode.TypeMatrix, (column, columns)):
                return footprints.of_array(self.footprint(column), columns)
            case (Opcode.TypeArray, (element, length)):
                return footprints.of_array(self.footprint(element), self.constants.get(length) or 1)
            case (Opcode.TypeStruct, members):
                return footprints.of_struct(map(self.footprint, members))
        return footprints.of_vector(4)  # a bool
