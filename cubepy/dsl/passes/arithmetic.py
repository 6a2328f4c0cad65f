"""Builds the language's arithmetic from operations on which all targets agree."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from cubepy.dsl import polyfills
from cubepy.dsl.frontend import inline_helper
from cubepy.dsl.ir import Block, Builder, Constant, Instruction, Module, Op, Rewriter, Value, instructions
from cubepy.dsl.ir.copier import Copier
from cubepy.dsl.ir.flows import flows_in, reached
from cubepy.dsl.ir.opcodes import COMPARISONS
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.polyfills.exponentials import exp_from_exp2
from cubepy.dsl.polyfills.halves import f16_bits
from cubepy.dsl.polyfills.precision import pin
from cubepy.dsl.polyfills.rounding import to_odd_f32
from cubepy.dsl.target import Target
from cubepy.dsl.types import BOOL, F16, F32, F64, U32, ScalarType, Type, unsigned_like, widened

_LOWERED = {Op.FLOOR_DIV, Op.MOD, Op.POW, Op.SHL, Op.SHR, Op.CONVERT, Op.MATH, Op.DIV, *COMPARISONS}
_REARRANGING = {Op.CONSTRUCT, Op.EXTRACT, Op.SELECT}
_MOVES = {*_REARRANGING, Op.SET, Op.STORE, Op.FRAGMENT_CONSTRUCT}


def lower_arithmetic(module: Module, target: Target) -> Module:
    return _Arithmetic(module, target).run()


class _Arithmetic(Rewriter):
    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module)
        self.build = LoweringBuilder(target)
        self.unguarded = _halves_only_stored(module) if target.strict_floats and "f16" in target.features else set()

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        return self.build.cast(args[0], F16) if old in self.unguarded else super().instruction(old, args)


def _halves_only_stored(module: Module) -> set[Instruction]:
    """Roundings to f16 that only memory and matrix units see, so that a driver has no way to drop them."""
    used = instructions(module.body)
    roundings = {i for i in used if i.op is Op.CONVERT and i.type is F16 and i.args[0].type is F32}
    if not roundings:
        return roundings
    staged = {i.place for i in used if i.op is Op.FRAGMENT_LOAD}
    sources: dict[Any, list[Any]] = defaultdict(list)
    for source, takers in flows_in(used, lambda i: i.args if i.op in _REARRANGING else ()).items():
        for taker in takers if source not in staged else ():
            sources[taker].append(source)
    return roundings - reached(sources, (arg for i in used if i.op not in _MOVES for arg in i.args))


def inline_polyfill(build: Builder, target: Target, polyfill: Any, result: ScalarType, *args: Value) -> Value:
    """A kernel may need one hundreds of times, so the front end runs once, and each use is a copy of its IR."""
    # repr tells -0.0 from 0.0.
    operands = tuple((a.type, a.value, repr(a.value)) if type(a) is Constant else (a.type, None, "") for a in args)
    body, value = _compiled(polyfill, target, result, operands)
    return Copier(build, body, args).copy(value)


@functools.lru_cache(maxsize=512)
def _compiled(polyfill: Any, target: Target, result: ScalarType, operands: tuple[Any, ...]) -> tuple[Block, Value]:
    build = LoweringBuilder(target, in_polyfill=True)
    args = [
        build.emit(Op.PARAMETER, dtype, detail=k) if number is None else build.constant(dtype, number)
        for k, (dtype, number, _) in enumerate(operands)
    ]
    return build.block, inline_helper(build, polyfill, result, *args)


def _is_power_of_two(value: Value) -> bool:
    """Whether it is a constant whose reciprocal is exact and normal."""
    if not isinstance(value, Constant):
        return False
    fraction, exponent = math.frexp(value.value)
    return abs(fraction) == 0.5 and abs(exponent) < 126


class LoweringBuilder(Builder):
    """Lowers each instruction as it is emitted, so that polyfills can use the whole language."""

    def __init__(self, target: Target, in_polyfill: bool = False) -> None:
        super().__init__()
        self.target = target
        # In a polyfill, `/` and casts to f32 are left as the hardware has them.
        self.in_polyfill = in_polyfill

    def emit(
        self, op: Op, type_: Type | None, args: Sequence[Value] = (), detail: Any = None, place: Any = None
    ) -> Value:
        if op not in _LOWERED or all(isinstance(arg, Constant) for arg in args):
            return super().emit(op, type_, args, detail, place)
        assert isinstance(type_, ScalarType)
        source = args[0].type
        if op is Op.CONVERT:
            return self._convert(args[0], type_)
        if op in COMPARISONS:
            return self._compare(op, args[0], args[1])
        if op in (Op.SHL, Op.SHR):
            count = self.apply(Op.AND, args[1], source.bits - 1)
            return self.apply(Op.SHIFT_LEFT if op is Op.SHL else Op.SHIFT_RIGHT, args[0], count)
        if source.size < 4:
            return self._in_32_bits(op, type_, args, detail)
        if op is Op.DIV and _is_power_of_two(divisor := cast(Constant, args[1])):
            return self.mul(args[0], 1 / divisor.value)
        if op is Op.DIV and self.in_polyfill:
            return super().emit(op, type_, args)
        if op is Op.POW and isinstance(args[1], Constant) and args[1].value == 0.5:
            return self.emit(Op.MATH, type_, args[:1], "sqrt")  # as NumPy does
        if op in (Op.FLOOR_DIV, Op.MOD) and source.is_integer:
            return self._divide(op, args[0], args[1])
        if detail == "exp" and source is F32 and self.target.has_accurate_exp2:
            return self._inline(exp_from_exp2, type_, *args)
        return self._inline(polyfills.find(detail or op.value, source), type_, *args)

    def _inline(self, polyfill: Any, type_: ScalarType, *args: Value) -> Value:
        return inline_polyfill(self, self.target, polyfill, type_, *args)

    def _in_32_bits(self, op: Op, type_: ScalarType, args: Sequence[Value], detail: Any) -> Value:
        source = args[0].type
        if (narrow := polyfills.find_narrow(detail, source)) is not None:
            return self._inline(narrow, type_, *args)
        wide = [self.cast(arg, widened(source)) for arg in args]
        return self.convert(self.emit(op, BOOL if type_ is BOOL else widened(source), wide, detail), type_)

    def _convert(self, value: Value, type_: ScalarType) -> Value:
        source = value.type
        if source is type_:
            return value
        if type_ is BOOL:
            return self.apply(Op.NE, value, 0)
        if source is BOOL:
            return self.select(value, self.constant(type_, 1), 0)
        if type_.is_float:
            return self._to_float(value, type_)
        if not source.is_float:
            return self.cast(value, type_)
        # Out of range, hardware gives anything.
        value = self.cast(value, widened(source))
        result = self.cast(self.cast(value, widened(type_)), type_)
        result = self.select(self.apply(Op.GT, value, float(type_.lowest)), result, type_.lowest)
        result = self.select(self.apply(Op.LT, value, float(type_.highest + 1)), result, type_.highest)
        return self.select(self._is_nan(value), self.constant(type_, 0), result)

    def _to_float(self, value: Value, type_: ScalarType) -> Value:
        """Drivers drop a rounding whose result is converted again, unless it passes through integers."""
        if type_ is F32 and value.type.size >= 4 and not self.in_polyfill:
            is_split = value.type is U32 and not self.target.strict_floats
            return self._inline(pin, F32, self._from_halves(value) if is_split else self.cast(value, F32))
        if type_ is not F16:
            return self.cast(value, type_)
        single = self._inline(to_odd_f32, F32, value) if value.type is F64 else self.convert(value, F32)
        if "f16" not in self.target.features:
            return self.cast(single, F16)
        if self.target.strict_floats:
            bits = self.apply(Op.MIN, self.emit(Op.TO_BITS, U32, [self.cast(single, F16)]), 0xFFFE)
        else:  # the driver may round toward zero
            bits = self._inline(f16_bits, U32, single)
        return self.emit(Op.FROM_BITS, F16, [bits])

    def _from_halves(self, value: Value) -> Value:
        """A u32 as an f32, rounded once. From 2**31 up, SwiftShader's own conversion rounds twice."""
        high, low = self.apply(Op.SHIFT_RIGHT, value, 16), self.apply(Op.AND, value, 0xFFFF)
        return self.add(self.mul(self.cast(high, F32), 65536.0), self.cast(low, F32))

    def _is_nan(self, value: Value) -> Value:
        return self.emit(Op.MATH, BOOL, [value], "isnan")

    def _compare(self, op: Op, left: Value, right: Value) -> Value:
        if not left.type.is_float or self.target.strict_floats:
            return super().emit(op, BOOL, (left, right))
        # The driver may assume that there is no NaN, so its bits are tested apart.
        ordered = self.invert(self.apply(Op.OR, self._is_nan(left), self._is_nan(right)))
        holds = self.apply(Op.AND, super().emit(Op.EQ if op is Op.NE else op, BOOL, (left, right)), ordered)
        return self.invert(holds) if op is Op.NE else holds

    def _divide(self, op: Op, left: Value, right: Value) -> Value:
        """Python's `//` and `%`, from an unsigned quotient: drivers disagree on signed ones."""
        divisor = int(right.value) if isinstance(right, Constant) else None
        if divisor == 0:
            return right
        if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
            if op is Op.MOD:
                return self.apply(Op.AND, left, divisor - 1)
            return self.apply(Op.SHIFT_RIGHT, left, divisor.bit_length() - 1)
        is_zero = self.apply(Op.EQ, right, 0)
        quotient = self._floor_quotient(
            left, self.select(is_zero, self.constant(right.type, 1), right), is_nonnegative(right)
        )
        result = quotient if op is Op.FLOOR_DIV else self.sub(left, self.mul(quotient, right))
        return self.select(is_zero, right, result)

    def _floor_quotient(self, left: Value, right: Value, right_is_positive: bool) -> Value:
        signed, unsigned = left.type, unsigned_like(left.type)

        def quotient(a: Value, b: Value) -> Value:
            return self.cast(self.apply(Op.QUOTIENT, self.cast(a, unsigned), self.cast(b, unsigned)), signed)

        def sign_mask(value: Value) -> Value:
            return self.apply(Op.SHIFT_RIGHT, value, signed.bits - 1)

        if right_is_positive and is_nonnegative(left):
            return quotient(left, right)
        if right_is_positive:
            # For a negative `a`, floor(a / b) is ~(~a / b).
            return self.apply(Op.XOR, quotient(self.apply(Op.XOR, left, sign_mask(left)), right), sign_mask(left))
        a, b = (self.sub(self.apply(Op.XOR, v, sign_mask(v)), sign_mask(v)) for v in (left, right))
        opposed = self.all_of([self.apply(Op.LT, self.apply(Op.XOR, left, right), 0), self.apply(Op.NE, left, 0)])
        size = quotient(self.select(opposed, self.sub(a, 1), a), b)
        return self.select(opposed, self.invert(size), size)
