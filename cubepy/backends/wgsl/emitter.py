"""Writes lowered IR as one WGSL entry point, `main`. The scalars are a uniform after the buffers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.backends.namer import Namer
from cubepy.backends.shader import features_used
from cubepy.backends.text import INFIX, TextEmitter, bare, integer_digits
from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Op, Space, Variable
from cubepy.dsl.ir.nodes import buffers, parameters, places
from cubepy.dsl.passes.browser_barriers import UNIFORM_LOAD
from cubepy.dsl.target import Target
from cubepy.dsl.types import BOOL, F32, I32, I64, U32, U64, ScalarType, VectorType

_FUNCTIONS = {
    Op.MIN: "min",
    Op.MAX: "max",
    Op.FMA: "fma",
    Op.PLANE_SHUFFLE: "subgroupShuffle",
    Op.PLANE_BALLOT: "subgroupBallot",
}
_NATIVE = {"rsqrt": "inverseSqrt", "count_ones": "countOneBits", "reverse_bits": "reverseBits"}
_PLANE = {"sum": "Add", "product": "Mul"}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f16": "h", "f32": "f", "f64": "lf"}
# The built-in, and which of its three lanes if it is a vector.
_POSITIONS = {
    "unit": ("local_invocation_index", ""),
    "cube_column": ("workgroup_id", ".x"),
    "cube_row": ("workgroup_id", ".y"),
    "cube_columns": ("num_workgroups", ".x"),
    "plane_size": ("subgroup_size", ""),
    "plane": ("subgroup_id", ""),
    "lane": ("subgroup_invocation_id", ""),
}


def emit(module: Module, target: Target) -> bytes:
    return _Emitter(module).run(target).encode()


def _type(type_: Any) -> str:
    return f"vec{type_.lanes}<{type_.element}>" if isinstance(type_, VectorType) else str(type_)


def _arguments(call: Instruction, args: list[str]) -> list[str]:
    """`a < b` keeps its parentheses, since WGSL reads `f(a < b, c > d)` as a template."""
    return [
        text if isinstance(value, Instruction) and value.op is Op.LT else bare(text)
        for value, text in zip(call.args, args, strict=True)
    ]


class _Emitter(TextEmitter):
    loop_header = "loop"
    discarding = "_ = "

    def __init__(self, module: Module) -> None:
        super().__init__(module, Namer())
        self.built_ins: dict[str, tuple[str, str]] = {}
        self.helpers: dict[str, tuple[str, str]] = {}  # by purpose: the name and the definition

    def run(self, target: Target) -> str:
        private = [p for p in places(self.module.body) if isinstance(p, Variable) or p.space is Space.LOCAL]
        for place in private:
            self.line(f"    var {self.names[place]}: {self.declared_type(place)};")
        if private:
            self.line("")
        self.block(self.module.body)
        inputs = "".join(
            f"    @builtin({built_in}) {name}: {type_},\n" for built_in, (name, type_) in self.built_ins.items()
        )
        sections = [
            "\n".join([f"// {Namer().name(self.module.name)}", *self.directives(target)]),
            self.globals(),
            *(definition for _, definition in self.helpers.values()),
            f"@compute @workgroup_size({self.module.geometry.units})\nfn main(\n{inputs}) {{\n"
            + "\n".join(self.lines)
            + "\n}",
        ]
        return "\n\n".join(sections) + "\n"

    def directives(self, target: Target) -> list[str]:
        features = features_used(self.module)
        lines = ["enable f16;"] if "f16" in features else []
        if "planes" in features and target.is_for_browsers:
            # A plane operation in a branch is over the lanes that reach it, which WGSL refuses by default.
            lines += ["enable subgroups;", "diagnostic(off, subgroup_uniformity);"]
        return lines

    def globals(self) -> str:
        body, block = self.module.body, self.namer.name("Parameters")
        variables = [
            f"var<storage, {'read_write' if m in self.written else 'read'}> {self.names[m]}: {self.declared_type(m)};"
            for m in buffers(body)
        ] + [f"var<uniform> {self.parameters}: {block};"]
        members = [f"    {self.members[s.detail]}: {s.type}," for s in parameters(body)]
        lines = [f"struct {block} {{", *(members or ["    unused: u32,"]), "}", ""]  # WGSL has no empty structs
        lines += [f"@group(0) @binding({binding}) {variable}" for binding, variable in enumerate(variables)]
        shared = [p for p in places(body) if isinstance(p, Memory) and p.space is Space.SHARED]
        return "\n".join(lines + [f"var<workgroup> {self.names[m]}: {self.declared_type(m)};" for m in shared])

    def declared_type(self, place: Variable | Memory) -> str:
        if isinstance(place, Variable):
            return _type(place.type)
        element = f"atomic<{place.element}>" if place in self.atomic else _type(place.element)
        return f"array<{element}>" if place.space is Space.BUFFER else f"array<{element}, {place.length}>"

    def helper(self, purpose: str, signature_and_body: str) -> str:
        if purpose not in self.helpers:
            name = self.namer.name(purpose)
            self.helpers[purpose] = name, f"fn {name}{signature_and_body}"
        return self.helpers[purpose][0]

    def definition(self, name: str, instruction: Instruction, expression: str) -> str:
        return f"let {name} = {expression}"

    def constant(self, constant: Constant) -> str:
        dtype, value = constant.type, constant.value
        if dtype is BOOL:
            return str(value).lower()
        if dtype.is_float and (not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0)):
            # A constant expression may not be infinite or NaN, and Chromium drops the sign of a zero in one.
            call = self.helper("float_from_bits", "(bits: u32) -> f32 {\n    return bitcast<f32>(bits);\n}")
            text = f"{call}({int(np.float32(value).view(np.uint32)):#x}u)"
            return text if dtype is F32 else f"{dtype}({text})"
        if dtype.is_signed and value == dtype.lowest:  # its absolute value is not a literal of the type
            return f"({value + 1}{_SUFFIXES[dtype.name]} - 1{_SUFFIXES[dtype.name]})"
        digits = repr(value) if dtype.is_float else integer_digits(int(value))
        if dtype is F32 and np.float32(float(short := str(np.float32(value)))) == value and abs(value) < 1e38:
            digits = short
        text = digits + _SUFFIXES[dtype.name]
        return f"({text})" if text.startswith("-") else text

    def instruction(self, instruction: Instruction, args: list[str]) -> str:
        op, type_, detail = instruction.op, instruction.type, instruction.detail
        if isinstance(instruction.place, Memory):
            return self.access(instruction, args)
        if op in INFIX:
            return self.infix(instruction, "!=" if op is Op.XOR and type_ is BOOL else INFIX[op], args)
        match op:
            case Op.POSITION:
                built_in, lane = _POSITIONS[detail]
                if built_in not in self.built_ins:
                    self.built_ins[built_in] = self.namer.name(built_in), "vec3<u32>" if lane else "u32"
                return self.built_ins[built_in][0] + lane
            case Op.NEG:
                return (
                    f"(-{args[0]})" if type_.is_float or type_.is_signed else f"(0{_SUFFIXES[type_.name]} - {args[0]})"
                )
            case Op.SHIFT_LEFT | Op.SHIFT_RIGHT:
                count = instruction.args[1]
                by = f"{count.value}u" if isinstance(count, Constant) else self.cast(args[1], type_, U32)
                return f"({args[0]} {'<<' if op is Op.SHIFT_LEFT else '>>'} {by})"
            case Op.SELECT:
                return f"select({', '.join(reversed(_arguments(instruction, args)))})"
            case Op.CAST:
                return self.cast(args[0], instruction.args[0].type, type_)
            case Op.BITCAST:
                return self.bitcast(bare(args[0]), instruction.args[0].type, type_)
            case Op.BARRIER:
                return "storageBarrier(); workgroupBarrier()" if detail else "workgroupBarrier()"
        return f"{self.function(instruction)}({', '.join(_arguments(instruction, args))})"

    def function(self, instruction: Instruction) -> str:
        if instruction.op is Op.CONSTRUCT:
            return _type(instruction.type)
        if instruction.op is Op.NATIVE:
            return _NATIVE.get(instruction.detail, str(instruction.detail))
        if instruction.op in (Op.PLANE_REDUCE, Op.PLANE_SCAN):
            reach, _, name = instruction.detail.rpartition("_")
            return f"subgroup{reach.title()}{_PLANE.get(name, name.title())}"
        return _FUNCTIONS[instruction.op]

    def cast(self, text: str, source: ScalarType, result: ScalarType) -> str:
        if source is result:
            return text
        if source.is_integer and result.is_integer and source.size != result.size and source.kind != result.kind:
            text = f"{ {I32: I64, I64: I32, U32: U64, U64: U32}[source] }({bare(text)})"  # its own sign extends it
        return f"{result}({bare(text)})"

    def bitcast(self, text: str, source: Any, result: Any) -> str:
        # wgpu cannot bitcast between a word and two halves; going through f32 is exact.
        if isinstance(result, VectorType):
            return f"vec2<f16>(unpack2x16float({text}))"
        if isinstance(source, VectorType):
            return f"pack2x16float(vec2<f32>({text}))"
        return f"bitcast<{result}>({text})"

    def access(self, instruction: Instruction, args: list[str]) -> str:
        memory, op = instruction.place, instruction.op
        count = 1 if op is Op.ATOMIC else len(args) - (op is Op.STORE)
        args = list(map(bare, args))
        indices, operands = args[:count], args[count:]
        element = self.names[memory] + "".join(f"[{index}]" for index in indices)
        if instruction.detail == UNIFORM_LOAD:
            return f"workgroupUniformLoad(&{element})"
        if memory not in self.atomic:
            return element if op is Op.LOAD else f"{element} = {operands[0]}"
        if instruction.detail == "compare_exchange":
            return f"{self.compare_exchange(memory)}({', '.join(args)})"
        return f"atomic{(instruction.detail or op.value).title()}({', '.join([f'&{element}', *operands])})"

    def compare_exchange(self, memory: Memory) -> str:
        """WGSL's own may fail even though the values match."""
        array, dtype = self.names[memory], memory.element
        key = f"compare_exchange_{array}"
        if key in self.helpers:
            return self.helpers[key][0]
        locals_ = Namer()
        locals_.name(array)  # so that none hides it
        index, expected, value, found, result = map(locals_.name, ("index", "expected", "value", "found", "result"))
        return self.helper(
            key,
            f"({index}: i32, {expected}: {dtype}, {value}: {dtype}) -> {dtype} {{\n"
            f"    var {found}: {dtype};\n"
            f"    loop {{\n"
            f"        let {result} = atomicCompareExchangeWeak(&{array}[{index}], {expected}, {value});\n"
            f"        {found} = {result}.old_value;\n"
            f"        if ({result}.exchanged || {found} != {expected}) {{\n"
            f"            break;\n"
            f"        }}\n"
            f"    }}\n"
            f"    return {found};\n"
            f"}}",
        )
