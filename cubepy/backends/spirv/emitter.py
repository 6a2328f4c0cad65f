"""Walks lowered IR and writes one SPIR-V function."""

from __future__ import annotations

from typing import Any

from cubepy.backends.spirv import spec, tables
from cubepy.backends.spirv.assembler import Assembler, string
from cubepy.backends.spirv.interface import Interface
from cubepy.backends.spirv.spec import GLSL, Capability, ExecutionMode, GroupOperation, MemorySemantics, Opcode, Scope
from cubepy.dsl.ir import (
    Block,
    Break,
    Constant,
    Continue,
    If,
    Instruction,
    Label,
    Loop,
    Memory,
    Module,
    Op,
    Space,
    Value,
    instructions,
)
from cubepy.dsl.ir.nodes import ends_in_jump
from cubepy.dsl.ir.opcodes import PLANE_OPS
from cubepy.dsl.target import Target
from cubepy.dsl.types import I32, I64, U32, U64, ScalarType, element_of

_LONG_LOOP = 100  # instructions
_GROUP_OPERATIONS = {
    "": GroupOperation.Reduce,
    "inclusive": GroupOperation.InclusiveScan,
    "exclusive": GroupOperation.ExclusiveScan,
}


def _is_staged(loop: Loop) -> bool:
    """NVIDIA's compiler makes eight copies of a loop over tiles, which runs no faster and takes long to compile."""
    body = instructions(loop.body)
    return len(body) > _LONG_LOOP and any(instruction.op is Op.BARRIER for instruction in body)


def emit(module: Module, target: Target) -> bytes:
    return _Emitter(module, target).run()


class _Emitter:
    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target = module, target
        self.out = out = Assembler()
        out.require(Capability.Shader)
        self.glsl = out.new_id()
        out.add("imports", Opcode.ExtInstImport, self.glsl, *string("GLSL.std.450"))
        void = out.shared_type(Opcode.TypeVoid)
        self.main = out.compute(
            Opcode.Function, void, 0, out.shared_type(Opcode.TypeFunction, void), section="prologue"
        )
        out.name(self.main, module.name)
        out.add("prologue", Opcode.Label, out.new_id())
        self.interface = Interface(module, out)
        self.ids: dict[Value, int] = {}
        self.targets: dict[tuple[type, Label], int] = {}

    def run(self) -> bytes:
        self.block(self.module.body, Opcode.Return)
        self.out.do(Opcode.FunctionEnd)
        self.header()
        return self.out.finish()

    def header(self) -> None:
        out, model = self.out, spec.MemoryModel.GLSL450
        if self.interface.vulkan_model:
            out.require(Capability.VulkanMemoryModel)
            model = spec.MemoryModel.Vulkan
        out.add("header", Opcode.MemoryModel, spec.AddressingModel.Logical, model)
        inputs = self.interface.built_ins.values()
        out.add("header", Opcode.EntryPoint, spec.ExecutionModel.GLCompute, self.main, *string("main"), *inputs)
        out.add("header", Opcode.ExecutionMode, self.main, ExecutionMode.LocalSize, self.module.geometry.units, 1, 1)
        for width in sorted(out.float_widths) if self.target.strict_floats else ():
            asks_rounding = not (width == 32 and self.target.has_slow_rounding_mode)
            for mode in [ExecutionMode.SignedZeroInfNanPreserve] + [ExecutionMode.RoundingModeRTE] * asks_rounding:
                out.require(Capability[mode.name])
                out.add("header", Opcode.ExecutionMode, self.main, mode, width)

    def id(self, value: Value) -> int:
        if isinstance(value, Constant) and value not in self.ids:
            self.ids[value] = self.out.constant(value.type, value.value)
        return self.ids[value]

    def block(self, block: Block, ending: Opcode, *operands: int) -> None:
        """Write the statements, and `ending` unless the last is a jump."""
        for statement in block:
            if isinstance(statement, Instruction):
                self.ids[statement] = self.instruction(statement, [self.id(arg) for arg in statement.args])
                if statement.name and statement.type is not None:
                    self.out.name(self.ids[statement], statement.name)
            elif isinstance(statement, If):
                self.selection(statement)
            elif isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Break | Continue):
                self.out.do(Opcode.Branch, self.targets[type(statement), statement.label])
            else:
                self.out.do(Opcode.Return)
        if not ends_in_jump(block):
            self.out.do(ending, *operands)

    def selection(self, branch: If) -> None:
        out = self.out
        then, merge = out.new_id(), out.new_id()
        otherwise = out.new_id() if branch.otherwise else merge
        out.do(Opcode.SelectionMerge, merge, 0)
        out.do(Opcode.BranchConditional, self.id(branch.condition), then, otherwise)
        for label, body in ((then, branch.then), (otherwise, branch.otherwise)):
            if label != merge:
                out.do(Opcode.Label, label)
                self.block(body, Opcode.Branch, merge)
        out.do(Opcode.Label, merge)

    def loop(self, loop: Loop) -> None:
        out = self.out
        header, body, again, merge = (out.new_id() for _ in range(4))
        self.targets[Break, loop.label], self.targets[Continue, loop.label] = merge, again
        out.do(Opcode.Branch, header)
        out.do(Opcode.Label, header)
        out.do(Opcode.LoopMerge, merge, again, spec.LoopControl.DontUnroll if _is_staged(loop) else 0)
        out.do(Opcode.Branch, body)
        out.do(Opcode.Label, body)
        self.block(loop.body, Opcode.Branch, again)
        out.do(Opcode.Label, again)
        out.do(Opcode.Branch, header)
        out.do(Opcode.Label, merge)

    def instruction(self, instruction: Instruction, args: list[int]) -> int:
        """The result's id, or 0."""
        out, op = self.out, instruction.op
        if isinstance(instruction.place, Memory):
            return self.access(instruction, args)
        if op is Op.SET:
            out.do(Opcode.Store, self.interface.ids[instruction.place], args[0])
            return 0
        if op is Op.BARRIER:
            return self.barrier(instruction.detail)
        if op is Op.PARAMETER:
            return self.interface.read_parameter(instruction)
        if op is Op.POSITION:
            return self.interface.read_position(instruction.detail)
        result = out.type(instruction.type)
        if op is Op.GET:
            return out.compute(Opcode.Load, result, self.interface.ids[instruction.place])
        source = element_of(instruction.args[0].type)
        if op in (Op.EXTRACT, Op.FRAGMENT_EXTRACT):
            return out.compute(Opcode.CompositeExtract, result, args[0], instruction.detail)
        if op is Op.FRAGMENT_CONSTRUCT:
            fragment = out.compute(Opcode.CompositeConstruct, result, args[0])  # which fills it
            for k, element in enumerate(args[1:], 1):
                fragment = out.compute(Opcode.CompositeInsert, result, element, fragment, k)
            return fragment
        if op is Op.CAST:
            return self.cast(args[0], source, instruction.type)
        if op in PLANE_OPS:
            return self.plane(instruction, args)
        if instruction.detail == "dot_bytes":
            out.require(Capability.DotProductInput4x8BitPacked)
            out.require(Capability.DotProduct)
            return out.compute(Opcode.SDot, result, *args, spec.PackedVectorFormat.PackedVectorFormat4x8Bit)
        table: Any = tables.EXTENDED if op in tables.EXTENDED else tables.DIRECT
        opcode = tables.NATIVE[instruction.detail] if op is Op.NATIVE else table[op][source.kind]
        if isinstance(opcode, GLSL):
            return out.compute(Opcode.ExtInst, result, self.glsl, opcode, *args)
        return out.compute(opcode, result, *args)

    def cast(self, value: int, source: ScalarType, result: ScalarType) -> int:
        if source.is_float:
            opcode = (
                Opcode.FConvert if result.is_float else Opcode.ConvertFToS if result.is_signed else Opcode.ConvertFToU
            )
        elif result.is_float:
            opcode = Opcode.ConvertSToF if source.is_signed else Opcode.ConvertUToF
        elif source.size == result.size:
            opcode = Opcode.Bitcast
        elif source.is_signed == result.is_signed:
            opcode = Opcode.SConvert if source.is_signed else Opcode.UConvert
        else:  # resize first, so that the source's sign decides how it extends
            resized = {I32: I64, I64: I32, U32: U64, U64: U32}[source]
            return self.cast(self.cast(value, source, resized), resized, result)
        return self.out.compute(opcode, self.out.type(result), value)

    def access(self, instruction: Instruction, args: list[int]) -> int:
        out, op, memory = self.out, instruction.op, instruction.place
        is_seen_by_others = memory.space is Space.SHARED or (
            memory in self.interface.coherent and memory.space is Space.BUFFER
        )
        flags = [spec.MemoryAccess.NonPrivatePointer] if self.interface.vulkan_model and is_seen_by_others else []
        if op is Op.LOAD:
            pointer = self.interface.element(memory, instruction.type, *args)
            return out.compute(Opcode.Load, out.type(instruction.type), pointer, *flags)
        if op is Op.STORE:
            out.do(
                Opcode.Store, self.interface.element(memory, instruction.args[-1].type, *args[:-1]), args[-1], *flags
            )
            return 0
        pointer = self.interface.element(memory, memory.element, args[0])
        if op is Op.ATOMIC:
            return self.atomic(instruction, pointer, args[1:])
        layouts = spec.CooperativeMatrixLayout
        layout = out.word(layouts.ColumnMajorKHR if instruction.detail else layouts.RowMajorKHR)
        if op is Op.FRAGMENT_LOAD:
            return out.compute(
                Opcode.CooperativeMatrixLoadKHR, out.type(instruction.type), pointer, layout, args[1], *flags
            )
        out.do(Opcode.CooperativeMatrixStoreKHR, pointer, args[2], layout, args[1], *flags)
        return 0

    def atomic(self, instruction: Instruction, pointer: int, operands: list[int]) -> int:
        out, opcode = self.out, tables.ATOMIC[instruction.detail][instruction.type.kind]
        if opcode is Opcode.AtomicFAddEXT:
            out.require(Capability.AtomicFloat32AddEXT)
        whole_device = Scope.QueueFamily if self.interface.vulkan_model else Scope.Device
        scope = Scope.Workgroup if instruction.place.space is Space.SHARED else whole_device
        relaxed = [out.word(0)] * (2 if opcode is Opcode.AtomicCompareExchange else 1)
        # SPIR-V has the new value before the expected one.
        return out.compute(opcode, out.type(instruction.type), pointer, out.word(scope), *relaxed, *reversed(operands))

    def barrier(self, orders_buffers: bool) -> int:
        semantics = MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory
        if orders_buffers:
            semantics |= MemorySemantics.UniformMemory
        if self.interface.vulkan_model:
            semantics |= MemorySemantics.MakeAvailable | MemorySemantics.MakeVisible
        self.out.do(Opcode.ControlBarrier, *map(self.out.word, (Scope.Workgroup, Scope.Workgroup, semantics)))
        return 0

    def plane(self, instruction: Instruction, args: list[int]) -> int:
        if instruction.op is Op.PLANE_SHUFFLE:
            capability, opcode = Capability.GroupNonUniformShuffle, Opcode.GroupNonUniformShuffle
        elif instruction.op is Op.PLANE_BALLOT:
            capability, opcode = Capability.GroupNonUniformBallot, Opcode.GroupNonUniformBallot
        else:
            reach, _, name = instruction.detail.rpartition("_")
            capability, opcode = Capability.GroupNonUniformVote, tables.PLANE[name][instruction.type.kind]
            if not instruction.type.is_bool:
                capability, args = Capability.GroupNonUniformArithmetic, [_GROUP_OPERATIONS[reach], *args]
        self.out.require(capability)
        return self.out.compute(opcode, self.out.type(instruction.type), self.out.word(Scope.Subgroup), *args)
