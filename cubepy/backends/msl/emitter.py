"""Writes lowered IR as one MSL kernel function. The scalars are a struct in the slot after the buffers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.backends.msl.helpers import HELPERS
from cubepy.backends.namer import Namer
from cubepy.backends.text import INFIX, TextEmitter, bare, integer_digits
from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Op, Space, Value, Variable
from cubepy.dsl.ir.nodes import buffers, parameters, places
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS
from cubepy.dsl.target import Target
from cubepy.dsl.types import BOOL, F32, FragmentType, ScalarType, VectorType, unsigned_like
from cubepy.errors import DeviceError

_SCALARS = {"bool": "bool", "i32": "int", "u32": "uint", "i64": "long", "u64": "ulong", "f16": "half", "f32": "float"}
_SUFFIXES = {"i32": "", "u32": "u", "i64": "l", "u64": "ul", "f16": "h", "f32": "f"}
_SPACES = {Space.BUFFER: "device", Space.SHARED: "threadgroup"}
_OPERATORS = {**INFIX, Op.SHIFT_LEFT: "<<", Op.SHIFT_RIGHT: ">>"}
_LOGICAL = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!="}  # the bitwise ones would promote a bool to an int
_MAY_OVERFLOW = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHIFT_LEFT}
_NATIVE = {"abs": "fabs", "round": "rint", "count_ones": "popcount"}
_ATOMICS = {"load": "load", "store": "store", "exchange": "exchange"}  # the others are fetch_*
# The argument's name, its attribute, and which of its three lanes if it is a vector.
_POSITIONS = {
    "unit": ("unit", "thread_index_in_threadgroup", ""),
    "cube_column": ("cube_position", "threadgroup_position_in_grid", ".x"),
    "cube_row": ("cube_position", "threadgroup_position_in_grid", ".y"),
    "cube_columns": ("cube_count", "threadgroups_per_grid", ".x"),
    "plane_size": ("plane_size", "threads_per_simdgroup", ""),
    "plane": ("plane", "simdgroup_index_in_threadgroup", ""),
    "lane": ("lane", "thread_index_in_simdgroup", ""),
}
_PREAMBLE = """\
// Needs MSL 3.0.
#include <metal_stdlib>

using namespace metal;"""


def emit(module: Module, target: Target) -> bytes:
    return _Emitter(module).run().encode()


def entry_point(kernel: str) -> str:
    """The function's name in the shader of a kernel called `kernel`."""
    return Namer("msl").name(kernel)


def _type(type_: Any) -> str:
    if isinstance(type_, FragmentType):
        return f"simdgroup_{_type(type_.element)}8x8"
    return f"{_type(type_.element)}{type_.lanes}" if isinstance(type_, VectorType) else _SCALARS[type_.name]


class _Emitter(TextEmitter):
    loop_header = "while (true)"
    discarding = ""

    def __init__(self, module: Module) -> None:
        namer = Namer("msl")
        self.entry = namer.name(module.name)  # first, so that it is what `entry_point` gives
        super().__init__(module, namer)
        self.inputs: dict[str, tuple[str, str]] = {}  # by attribute: the type and the name
        self.helper_names: dict[str, str] = {}  # by purpose; the types overload it
        self.helpers: dict[str, None] = {}
        self.unsigned_forms: dict[str, str] = {}

    def run(self) -> str:
        body = self.module.body
        for place in places(body):
            if isinstance(place, Variable) or place.space is not Space.BUFFER:
                self.line(f"    {self.declaration(place)};")
        if self.lines:
            self.line("")
        self.block(body)
        slots = [
            f"{'' if m in self.written else 'const '}device {self.cell(m)}* {self.names[m]}" for m in buffers(body)
        ]
        sections = [_PREAMBLE]
        if self.members:
            block = self.namer.name("Parameters")
            fields = "".join(f"    {_type(s.type)} {self.members[s.detail]};\n" for s in parameters(body))
            sections.append(f"struct {block} {{\n{fields}}};")
            slots.append(f"constant {block}& {self.parameters}")
        arguments = [f"{slot} [[buffer({index})]]" for index, slot in enumerate(slots)]
        arguments += [f"{type_} {name} [[{attribute}]]" for attribute, (type_, name) in self.inputs.items()]
        # Without the attribute, a kernel that needs many registers may be allowed fewer units.
        head = f"[[max_total_threads_per_threadgroup({self.module.geometry.units})]]\nkernel void {self.entry}("
        kernel = [head, ",\n".join(f"    {argument}" for argument in arguments), ") {", *self.lines, "}"]
        return "\n\n".join([*sections, *self.helpers, "\n".join(kernel)]) + "\n"

    def cell(self, memory: Memory) -> str:
        return "atomic_" * (memory in self.atomic) + _type(memory.element)

    def declaration(self, place: Variable | Memory) -> str:
        if isinstance(place, Memory):
            space = "threadgroup " if place.space is Space.SHARED else ""
            return f"{space}{self.cell(place)} {self.names[place]}[{place.length}]"
        # Merely copying an unset variable is undefined in C++.
        return f"{_type(place.type)} {self.names[place]}{'' if isinstance(place.type, FragmentType) else ' = {}'}"

    def helper(self, purpose: str, hint: str = "", **fields: str) -> str:
        hint = hint or purpose
        if hint not in self.helper_names:
            self.helper_names[hint] = self.namer.name(hint)
        self.helpers[HELPERS[purpose].substitute(fields, name=self.helper_names[hint])] = None
        return self.helper_names[hint]

    def position(self, name: str) -> str:
        hint, attribute, lane = _POSITIONS[name]
        if attribute not in self.inputs:
            self.inputs[attribute] = "uint3" if lane else "uint", self.namer.name(hint)
        return self.inputs[attribute][1] + lane

    def definition(self, name: str, instruction: Instruction, expression: str) -> str:
        return f"{_type(instruction.type)} {name} = {expression}"

    def constant(self, constant: Constant) -> str:
        dtype, value = constant.type, constant.value
        if dtype is BOOL:
            return str(value).lower()
        if dtype.is_float and not math.isfinite(value):
            bits = int(np.float32(value).view(np.uint32))
            text = {0x7F800000: "INFINITY", 0xFF800000: "(-INFINITY)"}.get(bits, f"as_type<float>({bits:#x}u)")
            return text if dtype is F32 else f"half({bare(text)})"
        if dtype.is_signed and value == dtype.lowest:  # its absolute value is not a literal of the type
            return f"({value + 1}{_SUFFIXES[dtype.name]} - 1)"
        text = (str(np.float32(value)) if dtype.is_float else integer_digits(int(value))) + _SUFFIXES[dtype.name]
        return f"({text})" if text.startswith("-") else text

    def instruction(self, instruction: Instruction, args: list[str]) -> str:
        op, type_, detail = instruction.op, instruction.type, instruction.detail
        if op in FRAGMENT_OPS:
            return self.fragment(instruction, args)
        if isinstance(instruction.place, Memory):
            return self.access(instruction, args)
        if op in _MAY_OVERFLOW and type_.is_signed:
            return self.wrapping(instruction, args)
        if op in _OPERATORS:
            return self.infix(instruction, _LOGICAL[op] if op in _LOGICAL and type_ is BOOL else _OPERATORS[op], args)
        match op:
            case Op.POSITION:
                return self.position(detail)
            case Op.NEG:
                return f"(-{args[0]})"
            case Op.SELECT:
                return "({} ? {} : {})".format(*args)
            case Op.BARRIER:
                return f"threadgroup_barrier({'mem_flags::mem_device | ' * bool(detail)}mem_flags::mem_threadgroup)"
            case Op.PLANE_SHUFFLE:
                return f"simd_shuffle({bare(args[0])}, ushort({bare(args[1])}))"
            case Op.PLANE_BALLOT:
                return f"{self.helper('ballot_words')}(simd_ballot({bare(args[0])}), {self.position('plane_size')})"
        return f"{self.function(instruction)}({', '.join(map(bare, args))})"

    def function(self, instruction: Instruction) -> str:
        match instruction.op:
            case Op.CAST | Op.CONSTRUCT:
                return _type(instruction.type)
            case Op.BITCAST:
                return f"as_type<{_type(instruction.type)}>"
            case Op.NATIVE:
                return _NATIVE.get(instruction.detail, str(instruction.detail))
            case Op.PLANE_REDUCE:
                return f"simd_{instruction.detail}"
            case Op.PLANE_SCAN:
                return f"simd_prefix_{instruction.detail}"
        return {Op.MIN: "min", Op.MAX: "max", Op.FMA: "fma"}[instruction.op]

    def wrapping(self, instruction: Instruction, args: list[str]) -> str:
        """Signed overflow is undefined in C++, so the arithmetic is unsigned. A chain converts back once."""
        operands = [self.unsigned(value, text) for value, text in zip(instruction.args, args, strict=True)]
        inner = f"-{operands[0]}" if instruction.op is Op.NEG else f" {_OPERATORS[instruction.op]} ".join(operands)
        text = f"{_type(instruction.type)}({inner})"
        self.unsigned_forms[text] = f"({inner})"
        return text

    def unsigned(self, value: Value, text: str) -> str:
        dtype = unsigned_like(value.type)
        if isinstance(value, Constant) and value.value >= 0:
            return self.constant(Constant(dtype, value.value))
        return self.unsigned_forms.get(text) or f"{_type(dtype)}({bare(text)})"

    def access(self, instruction: Instruction, args: list[str]) -> str:
        memory, op = instruction.place, instruction.op
        count = 1 if op is Op.ATOMIC else len(args) - (op is Op.STORE)
        (index, *lane), operands = map(bare, args[:count]), list(map(bare, args[count:]))
        element = f"{self.names[memory]}[{index}]"
        if memory in self.atomic:
            name, arguments = instruction.detail or op.value, ", ".join([f"&{element}", *operands])
            if name == "compare_exchange":
                return f"{self.helper(name, space=_SPACES[memory.space], type=_type(memory.element))}({arguments})"
            return f"atomic_{_ATOMICS.get(name, f'fetch_{name}')}_explicit({arguments}, memory_order_relaxed)"
        if lane and op is Op.STORE and memory.space is not Space.LOCAL:
            # Assigning to a lane rewrites the whole vector, and other units may be writing the rest.
            element = self.pointer(memory, index, memory.element.element)
        element += "".join(f"[{each}]" for each in lane)
        return element if op is Op.LOAD else f"{element} = {operands[0]}"

    def pointer(self, memory: Memory, index: str, element: ScalarType, qualifier: str = "") -> str:
        """To the scalars that start at one of the memory's cells."""
        address = f"&{self.names[memory]}[{index}]"
        if self.cell(memory) == _type(element):
            return address
        return f"reinterpret_cast<{qualifier}{_SPACES[memory.space]} {_type(element)}*>({address})"

    def fragment(self, instruction: Instruction, args: list[str]) -> str:
        op, memory, args = instruction.op, instruction.place, list(map(bare, args))
        kind: Any = instruction.type or instruction.args[-1].type
        if (kind.rows, kind.columns) != (8, 8):
            raise DeviceError(
                f"kernel `{self.module.name}` uses a fragment size that Metal lacks. "
                "It has (rows x columns x depth) 8x8x8 into f32 or f16."
            )
        element = _type(kind.element)
        if op is Op.FRAGMENT_FILL:
            return f"make_filled_simdgroup_matrix<{element}, 8, 8>({args[0]})"
        if memory is None:
            # The specification multiplies only matrices of one type.
            operands = [self.converted(v, text, element) for v, text in zip(instruction.args, args, strict=True)]
            return (
                f"{self.helper('mma', type=element)}({', '.join(operands)})" if op is Op.FRAGMENT_MMA else operands[0]
            )
        per_cell, transposed = memory.element.size // kind.element.size, str(bool(instruction.detail)).lower()
        stride = f"ulong({args[1]})" + f" * {per_cell}ul" * (per_cell > 1)
        if op is Op.FRAGMENT_STORE:
            first = self.pointer(memory, args[0], kind.element)
            return f"simdgroup_store({args[2]}, {first}, {stride}, ulong2(0ul), {transposed})"
        load = self.helper("load_fragment", space=_SPACES[memory.space], type=element)
        return f"{load}({self.pointer(memory, args[0], kind.element, 'const ')}, {stride}, {transposed})"

    def converted(self, fragment: Any, text: str, element: str) -> str:
        source = _type(fragment.type.element)
        if source == element:
            return text
        return f"{self.helper('fragment_to', f'fragment_to_{element}', source=source, type=element)}({text})"
