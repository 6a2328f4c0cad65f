"""The IR's verifier, on planted mistakes, and its printer."""

import re

import pytest

import cubepy as cb
from cubepy.dsl.ir import (
    Break,
    Builder,
    Constant,
    Continue,
    If,
    Instruction,
    Label,
    Loop,
    Memory,
    Module,
    Op,
    Return,
    Scope,
    Space,
    Variable,
)
from cubepy.dsl.ir.nodes import Geometry
from cubepy.dsl.ir.printer import format_module
from cubepy.dsl.ir.verifier import verify
from cubepy.dsl.types import BOOL, F16, F32, I32, U32, FragmentType, VectorType

ONE, HALF, YES, WORD = Constant(I32, 1), Constant(F32, 0.5), Constant(BOOL, True), Constant(U32, 1)
FLOATS, PRIVATE = Memory("x", Space.BUFFER, F32), Memory("kept", Space.LOCAL, I32, 4)
COUNT, LABEL = Variable("count", I32), Label()
TWO = Instruction(Op.ADD, I32, (ONE, ONE))
FOUR = Instruction(Op.ADD, I32, (TWO, TWO))
PAIR = Instruction(Op.CONSTRUCT, VectorType(F32, 2), (HALF, HALF))
TILE = Instruction(Op.FRAGMENT_FILL, FragmentType("a", F16, 8, 8), (Constant(F16, 0),))


def problem_with(*body):
    with pytest.raises(cb.CompileError, match="invalid IR for kernel `planted`") as caught:
        verify(Module("planted", Geometry((1, 1, 1)), list(body)))
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ([FOUR, TWO], "a value is used out of view"),
        ([If(YES, [TWO], []), FOUR], "a value is used out of view"),
        ([If(YES, [TWO], [FOUR])], "a value is used out of view"),
        ([Loop(LABEL, [TWO, Break(LABEL)]), FOUR], "a value is used out of view"),
        ([TWO, TWO], "an instruction appears twice"),
        ([If(YES, [TWO], [TWO])], "an instruction appears twice"),
        ([If(ONE, [], [])], "a condition is not a bool"),
        ([Return(), TWO], "a jump is not last in its block"),
        ([Loop(LABEL, []), Break(LABEL)], "a break is outside its target"),
        ([Scope(LABEL, [Continue(LABEL)])], "a continue is outside its loop"),
        ([Loop(LABEL, [Loop(LABEL, [])])], "a label is used twice"),
    ],
)
def test_broken_structure_is_refused(body, problem):
    assert problem in problem_with(*body)


@pytest.mark.parametrize(
    "fields",
    [
        (Op.ADD, I32, (ONE, HALF)),
        (Op.ADD, F32, (ONE, ONE)),
        (Op.ADD, I32, (ONE,)),
        (Op.ADD, BOOL, (YES, YES)),
        (Op.ADD, PAIR.type, (PAIR, PAIR)),
        (Op.DIV, I32, (ONE, ONE)),
        (Op.MIN, F32, (HALF, ONE)),
        (Op.QUOTIENT, I32, (ONE, ONE)),
        (Op.LT, I32, (ONE, ONE)),
        (Op.LT, BOOL, (ONE, WORD)),
        (Op.LT, BOOL, (YES, YES)),
        (Op.LT, BOOL, ()),
        (Op.SELECT, I32, (ONE, ONE, ONE)),
        (Op.CAST, I32, (YES,)),
        (Op.BITCAST, F16, (ONE,)),
        (Op.BITCAST, None, (ONE,)),
        (Op.CONSTRUCT, VectorType(F32, 3), (HALF, HALF)),
        (Op.EXTRACT, F32, (PAIR,), 2),
        (Op.MATH, F32, (HALF,), "no_such_function"),
        (Op.MATH, I32, (ONE,), "sin"),
        (Op.GET, F32, (), None, COUNT),
        (Op.GET, I32, ()),
        (Op.SET, None, (HALF,), None, COUNT),
        (Op.SET, I32, (ONE,), None, COUNT),
        (Op.LOAD, I32, (ONE,), None, FLOATS),
        (Op.LOAD, F32, (WORD,), None, FLOATS),
        (Op.LOAD, I32, (ONE,), None, COUNT),
        (Op.STORE, None, (ONE, ONE), None, FLOATS),
        (Op.BARRIER, None, (ONE, HALF), None, FLOATS),
        (Op.ATOMIC, I32, (ONE, ONE), "add", PRIVATE),
        (Op.ATOMIC, F32, (ONE, HALF), "compare_exchange", FLOATS),
        (Op.ATOMIC, F32, (ONE, HALF), "xor", FLOATS),
        (Op.PLANE_SHUFFLE, F32, (HALF, ONE)),
        (Op.PLANE_REDUCE, F32, (HALF,), "all"),
        (Op.PLANE_SCAN, F32, (HALF,), "inclusive_min"),
        (Op.FRAGMENT_FILL, TILE.type, (HALF,)),
        (Op.FRAGMENT_LOAD, TILE.type, (ONE, ONE)),
        (Op.FRAGMENT_MMA, TILE.type, (TILE, TILE, TILE)),
    ],
    ids=lambda fields: fields[0].value,
)
def test_an_ill_typed_instruction_is_refused(fields):
    assert re.search(rf": {fields[0].value}\(.*\) cannot give", problem_with(PAIR, TILE, Instruction(*fields)))


def test_the_printer_shows_every_kind_of_statement():
    build = Builder()
    limit = build.emit(Op.PARAMETER, I32, detail=3)
    limit.name = "limit"
    build.set(COUNT, 0)
    with build.inside([]) as body, build.loop() as label:
        count = build.get(COUNT)
        build.block.append(If(build.apply(Op.GE, count, limit), [Break(LABEL)], []))
        build.set(COUNT, build.add(count, 1))
        build.store(PRIVATE, count, count)
        found = build.atomic("add", FLOATS, count, 0.5)
        build.block.append(If(build.apply(Op.LT, found, 0), [Return()], [Continue(label)]))
    module = Module("sample", Geometry((4, 2, 1)), [*build.block, Scope(LABEL, body)])
    verify(module)
    assert format_module(module).splitlines() == [
        "kernel sample, cube (4, 2, 1)",
        "  $count.0: variable i32",
        "  $kept.1: local i32[4]",
        "  $x.2: buffer f32[]",
        "  %limit.3: i32 = parameter[3]",
        "  set $count.0, 0:i32",
        "  scope @4:",
        "    loop @5:",
        "      %6: i32 = get $count.0",
        "      %7: bool = ge %6, %limit.3",
        "      if %7:",
        "        break @4",
        "      %8: i32 = add %6, 1:i32",
        "      set $count.0, %8",
        "      store $kept.1, %6, %6",
        "      %9: f32 = atomic[add] $x.2, %6, 0.5:f32",
        "      %10: bool = lt %9, 0.0:f32",
        "      if %10:",
        "        return",
        "      else:",
        "        continue @5",
    ]
