"""The gradient of `svd`, which divides by the gap between each two singular values.

At a gap of zero, `U * f(S) @ Vh` needs the limit of `(f(a) - f(b)) / (a - b)`, which the gradients of the three factors
do not hold. So the backward kernel moves equal values a little apart before it computes again what follows from them.
That cannot reach the code after the launch. So if the factors leave the kernel, equal values are reported.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from cubepy.dsl import mathematics as m
from cubepy.dsl.derivative.gradient_path import GradientPath
from cubepy.dsl.frontend.entry import inline_helper
from cubepy.dsl.frontend.values import Dynamic
from cubepy.dsl.function import func
from cubepy.dsl.ir import Builder, Instruction, Op, Value
from cubepy.dsl.ir.flows import reached
from cubepy.dsl.ir.nodes import Site
from cubepy.dsl.linalg import SVD, dot, split_factors, transposed
from cubepy.dsl.polyfills.layout import by_width
from cubepy.dsl.types import BOOL

# For f32 and f64. The separation is relative, and balances its own error against the rounding that it divides.
_EPSILON, _SEPARATION = (2.0**-23, 2.0**-52), (2.0**-10, 2.0**-24)

_PROBLEM = "this matrix has two equal singular values, so its `svd` has no gradient from factors that are used later"
_ADVICE = (
    "Call `cb.svd` in the kernel that multiplies the factors together. "
    "`U @ Vh` alone, or `S` alone, has a gradient wherever it is computed."
)


@func
def _separated(s: Any, k: Any) -> Any:
    """The second value stays unless it is zero but for rounding, and its neighbours make way."""
    step, is_zero = by_width(s[0], _SEPARATION), s[1] <= s[0] * by_width(s[0], _EPSILON)
    middle = m.where(is_zero, m.where(s[0] == 0, 1, s[0]) * step, s[1])
    return (m.maximum(s[0], middle * (1 + step)), middle, m.minimum(s[-1], middle * (1 - step)))[k]


@func
def _are_equal(larger: Any, smaller: Any) -> Any:
    return larger - smaller <= larger * (by_width(larger, _SEPARATION) / 16)


@func
def _twist(vectors: Any, grads: Any, i: Any, j: Any) -> Any:
    """The gradient of the angle by which two vectors turn within their plane."""
    return dot(vectors[i], grads[j]) - dot(vectors[j], grads[i])


@func
def _moment(u: Any, vh: Any, d_u: Any, d_vh: Any, i: Any, j: Any, sign: Any, is_strict: Any) -> Any:
    """Of the two sides turning together, or against each other. It is zero if it could be rounding alone."""
    d_ut = transposed(d_u)
    moment = _twist(transposed(u), d_ut, i, j) + sign * _twist(vh, d_vh, i, j)
    noise = sum(abs(x) for x in (*d_ut[i], *d_ut[j], *d_vh[i], *d_vh[j])) * by_width(moment, _EPSILON)
    return m.where(abs(moment) < noise * m.where(is_strict, 256, 1), 0, moment)


@func
def _quotient(moment: Any, s: Any, i: Any, j: Any, sign: Any) -> Any:
    """Over twice the gap or twice the sum. Where that is zero the function jumps, and the slope is merely huge."""
    divisor = s[j] / 2 - sign * s[i] / 2
    least = m.where(s[0] == 0, 1, s[0]) * by_width(moment, _EPSILON)
    return m.where(moment == 0, 0, moment / 4 / m.where(divisor == 0, least, divisor))


@func
def _entry(row: Any, core: Any, column: Any, grads: Any) -> Any:
    """Of `U @ core @ Vh`. Factors that nothing chose may be NaN."""
    is_unused = grads[0] == 0
    for grad in grads[1:]:
        is_unused = is_unused & (grad == 0)
    return m.where(is_unused, 0, dot(tuple(dot(row, each) for each in transposed(core)), column))


def _wrapped(item: Any) -> Any:
    return tuple(map(_wrapped, item)) if isinstance(item, tuple | list) else Dynamic(item)


class SingularValues:
    """For all the `FACTORS` of one kernel, since one call's values may meet another's vectors."""

    def __init__(self, build: Builder, path: GradientPath) -> None:
        self.build = build
        values: list[Instruction] = []
        vectors: dict[Value, list[Instruction]] = defaultdict(list)
        for lane in path.used:
            if lane.op is Op.EXTRACT and lane in path.active and getattr(lane.args[0], "op", None) is Op.FACTORS:
                whole: Any = lane.args[0]
                is_value = lane.detail // whole.detail == whole.detail
                (values if is_value else vectors[whole]).append(lane)
        self.leaving = {whole for whole, lanes in vectors.items() if _leave(lanes, values, path)}
        self.separates = bool(values and vectors.keys() - self.leaving)

    def _call(self, helper: Any, result: Any, *args: Any) -> Value:
        return inline_helper(self.build, helper, result, *(_wrapped(a) if isinstance(a, tuple) else a for a in args))

    def forward(self, old: Instruction, args: Sequence[Value]) -> Value:
        u, s, vh = split_factors(args[old.detail**2 :], old.detail)
        if self.separates and old not in self.leaving:
            s = [self._call(_separated, old.type.element, s, k) for k in range(old.detail)]
        return self.build.construct([*itertools.chain(*u, s, *vh)])

    def backward(self, old: Instruction, factors: Value, grads: Sequence[Value | None]) -> list[Value]:
        """The gradient of each entry of the matrix."""
        build, size, dtype = self.build, old.detail, old.type.element
        filled = tuple(grad or build.zero(dtype) for grad in grads)
        (u, s, vh), (d_u, d_s, d_vh) = split_factors(build.lanes(factors), size), split_factors(filled, size)
        given: SVD = split_factors(grads, size)
        core = [[d_s[i] if i == j else build.zero(dtype) for j in range(size)] for i in range(size)]
        for i, j in itertools.combinations(range(size), 2):
            if not any(any(given.Vh[k]) or any(row[k] for row in given.U) for k in (i, j)):
                continue
            are_equal = self._call(_are_equal, BOOL, s[i], s[j])
            together = self._call(_moment, dtype, u, vh, d_u, d_vh, i, j, 1, are_equal)
            against = self._call(_moment, dtype, u, vh, d_u, d_vh, i, j, -1, False)
            shear, turn = (self._call(_quotient, dtype, x, s, i, j, sign) for x, sign in ((together, 1), (against, -1)))
            core[i][j], core[j][i] = build.add(shear, turn), build.sub(shear, turn)
            if old in self.leaving:
                is_turned = [] if given.S[i] or given.S[j] else [build.apply(Op.NE, together, 0)]
                with build.when(build.all_of([are_equal, *is_turned])):
                    assert old.location is not None
                    build.emit(Op.REPORT, None, (), Site("assert", (old.location.explain(_PROBLEM, _ADVICE),)))
        columns = list(zip(*vh, strict=True))
        return [self._call(_entry, dtype, row, tuple(core), column, filled) for row in u for column in columns]


def _number(vector: Instruction) -> int:
    """Which column of `U`, or row of `Vh`, this entry belongs to."""
    size = cast(Instruction, vector.args[0]).detail
    row, column = divmod(vector.detail, size)
    return cast(int, column if row < size else row - size - 1)


def _leave(vectors: list[Instruction], values: list[Instruction], path: GradientPath) -> bool:
    """Whether one reaches a result before its basis has cancelled, or before the singular values have weighted it.

    To cancel, it must be multiplied by another and be summed with the rest.
    """
    onward = {
        source: [each for each in targets if getattr(each, "op", None) is not Op.FACTORS]
        for source, targets in path.flows.items()
    }
    derived = reached(onward, vectors)

    def is_product(node: Any) -> bool:
        op = getattr(node, "op", None)
        return op is Op.POW or (op in (Op.MUL, Op.DIV, Op.FMA) and derived.issuperset(node.args[:2]))

    linear = {source: [each for each in onward.get(source, ()) if not is_product(each)] for source in derived}
    from_each = (reached(onward, [x for x in vectors if _number(x) == k]) for k in set(map(_number, vectors)))
    apart = derived - set.intersection(*from_each) - reached(onward, values)
    stored = (target for source in apart for target in onward.get(source, ()))
    return not {*reached(linear, vectors), *stored}.isdisjoint(path.results)
