"""`exp` from the hardware's `exp2`, where that is good to 2 ULP and `fma` is fused.

It takes a third of the polyfill's instructions, and a softmax or attention spends most of its time there.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl.annotations import f32, i32
from cubepy.dsl.frontend import inline_helper
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.ir import Builder, Instruction, Module, Op, Rewriter, Value
from cubepy.dsl.ir.tiles import Formula
from cubepy.dsl.mathematics import bitcast, fma
from cubepy.dsl.types import F32

_LOG2_E = float(np.float32(math.log2(math.e)))
_LOG2_E_REST = math.log2(math.e) - _LOG2_E  # positive, so that an infinity keeps its sign
_ROUNDER = 1.5 * 2.0**23 + 127  # added to a number, it leaves a biased exponent in the low bits


@func
def _exp(x: Any) -> Any:
    """`2 ** k * exp2(x * log2(e) - k)`. Where `k` is clamped, `exp2` overflows or underflows by itself."""
    middle = bitcast(f32(_ROUNDER), i32)
    bits = min(max(bitcast(fma(x, _LOG2_E, _ROUNDER), i32), middle - 126), middle + 126)
    minus_k = _ROUNDER - bitcast(bits, f32)
    return native("exp2", fma(x, _LOG2_E_REST, fma(x, _LOG2_E, minus_k))) * bitcast(bits << 23, f32)


def use_hardware_exp(module: Module) -> Module:
    return _HardwareExp(module).run()


class _HardwareExp(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        build = Builder()
        self.formula = Formula(build.block, inline_helper(build, _exp, F32, build.emit(Op.PARAMETER, F32, detail=0)))

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.MATH and old.detail == "exp" and old.type is F32:
            return self.formula.apply(self.build, args)
        return super().instruction(old, args)
