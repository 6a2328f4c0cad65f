"""Sums of products over named axes: `einsum`, `tensordot` and `vecdot`. Each pair of operands is one matmul."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import widened
from cubepy.errors import DTypeError, ShapeError
from cubepy.kernels.layout import Span
from cubepy.runtime.sizes.symbols import always_equal, highest
from cubepy.tensors.ops import arithmetic, checks, linalg, overflow, views
from cubepy.tensors.ops.patterns import ELLIPSIS, Axis, Group, Pattern, Term, parse
from cubepy.tensors.tensor import Tensor, apply


class _Factor(NamedTuple):
    tensor: Tensor
    names: list[str]  # one for each axis

    def length(self, names: Sequence[str]) -> int:
        return math.prod(self.lengths(names))

    def lengths(self, names: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.names.index(name)] for name in names]

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of names."""
        moved = self.tensor.transpose([self.names.index(name) for group in groups for name in group])
        return moved.reshape([self.length(group) for group in groups])

    def keeping(self, needed: set[str], dtype: DType) -> _Factor:
        """Summed along the other axes."""
        axes = [k for k, name in enumerate(self.names) if name not in needed]
        tensor = self.tensor.sum(axes, dtype=dtype) if axes else self.tensor
        return _Factor(tensor, [name for name in self.names if name in needed])


def _product(left: _Factor, right: _Factor, needed: set[str], dtype: DType) -> _Factor:
    left, right = left.keeping(needed | {*right.names}, dtype), right.keeping(needed | {*left.names}, dtype)
    batch = [name for name in left.names if name in right.names and name in needed]
    summed = [name for name in left.names if name not in needed]
    rows = [name for name in left.names if name not in right.names]
    columns = [name for name in right.names if name not in left.names]
    a, b = left.grouped(batch, rows, summed), right.grouped(batch, summed, columns)
    result_dtype = a.dtype if dtype is None else dtype
    if a.dtype.is_integer:  # which only a matmul checks
        product = linalg.matmul(a, b, dtype=dtype)
    elif not summed:
        product = a * b if dtype is None else a.astype(dtype) * b
    elif not rows and not columns:  # a matmul's tiles would be nearly empty
        wide = widened(a.dtype)
        product = (a.astype(wide) * b.mT.astype(wide)).sum(-1).astype(result_dtype)
    else:
        product = linalg.matmul(a, b, dtype=dtype)
    return _Factor(product.reshape(left.lengths(batch + rows) + right.lengths(columns)), batch + rows + columns)


def _contract(name: str, factors: list[_Factor], output: list[str], dtype: DType) -> Tensor:
    """Integers that take several steps take them in a wide dtype, since one step may undo another's overflow."""
    first = factors[0].tensor
    if first.dtype.is_float or dtype is not None:
        return _contracted(factors, output, dtype)
    uses = collections.Counter([*output, *(axis for factor in factors for axis in factor.names)])
    is_one_matmul = len(factors) == 2 and 1 not in uses.values()
    wide = widened(first.dtype) if is_one_matmul else overflow.widest(first)
    result = _contracted([_Factor(x.astype(wide), names) for x, names in factors], output, None)
    return overflow.narrowed(result, first.dtype, overflow.of_total(f"the result of {name}", first, first.dtype))


def _contracted(factors: list[_Factor], output: list[str], dtype: DType) -> Tensor:
    """Greedily: of the pairs that share an axis, the one whose product is smallest goes first."""
    lengths = {name: n for factor in factors for name, n in zip(factor.names, factor.tensor.shape, strict=True)}

    def needed_after(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(factor.names for k, factor in enumerate(factors) if k not in pair))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(factors[k].names) for k in pair)
        return not left & right, math.prod(highest(lengths[name]) for name in (left | right) & needed_after(pair))

    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[first] = _product(factors[first], factors[second], needed_after(pair), dtype)
        del factors[second]
    result = factors[0].keeping(set(output), dtype)
    return result.grouped(*([name] for name in output)).copy()


def _numbers(name: str, given: tuple[Any, ...], dtype: DType) -> list[Tensor]:
    if dtype is not None:
        given = tuple(x.astype(dtype) if isinstance(x, Tensor) else x for x in arithmetic.as_operands(name, given)[1])
    operands = arithmetic.promoted(name, given)
    if operands[0].dtype.is_bool:
        raise DTypeError(f"{name} takes numbers, not bool. Convert with .astype().")
    return operands


def _letters(pattern: Pattern, term: Term) -> list[Axis]:
    """In `einsum` each letter is an axis."""
    letters: list[Axis] = []
    for part in term:
        if isinstance(part, Group):
            raise pattern.error("einsum's pattern cannot have parentheses. Use rearrange first.", [part])
        if part.name != ELLIPSIS:
            letters += [Axis(letter, k, k + 1) for k, letter in enumerate(part.name, part.start)]
        elif any(axis.name == ELLIPSIS for axis in letters):
            raise pattern.error("einsum's pattern has `...` twice for one tensor", [part])
        else:
            letters.append(part)
    for axis in letters:
        if axis.name != ELLIPSIS and not axis.name.isalpha():
            raise pattern.error(f"an axis of einsum is one letter, not `{axis.name}`", [axis])
    return letters


def _expanded(letters: list[Axis], spare: int) -> list[Axis]:
    """With `...` as `spare` axes, numbered from the last so that they broadcast."""
    unnamed = [f"{ELLIPSIS}{k}" for k in range(spare, 0, -1)]
    return [a._replace(name=name) for a in letters for name in (unnamed if a.name == ELLIPSIS else [a.name])]


def _diagonal(pattern: Pattern, x: Tensor, axes: list[Axis]) -> _Factor:
    """Where a letter is repeated, the elements whose indices along those axes are equal."""
    names = [axis.name for axis in axes]
    for second in reversed(range(len(names))):
        if (first := names.index(names[second])) == second:
            continue
        if (length := x.shape[first]) != x.shape[second]:
            raise pattern.error(f"einsum got lengths {length} and {x.shape[second]} for a diagonal", [axes[second]])
        others = [k for k in range(x.ndim) if k not in (first, second)]
        square = x.transpose([first, second, *others]).reshape(length * length, *(x.shape[k] for k in others))
        spans = Span(0, length + 1, length), *(Span(0, 1, size) for size in square.shape[1:])
        x = apply(views.SLICE, [square], spans).transpose([*range(1, first + 1), 0, *range(first + 1, square.ndim)])
        del names[second]
    return _Factor(x, names)


def _output(pattern: Pattern, inputs: list[list[Axis]]) -> list[str]:
    counts = collections.Counter(axis.name for axes in inputs for axis in axes)
    spare = sum(name.startswith(ELLIPSIS) for name in counts)
    if pattern.output is None:
        once = sorted(name for name, count in counts.items() if count == 1 and name.isalpha())
        return [axis.name for axis in _expanded([Axis(ELLIPSIS, 0, 0)], spare)] + once
    names: list[str] = []
    for axis in _expanded(_letters(pattern, pattern.output), spare):
        if axis.name in names or axis.name not in counts:
            problem = "twice" if axis.name in names else "though no input has it"
            raise pattern.error(f"einsum's output has `{axis.name}` {problem}", [axis])
        names.append(axis.name)
    if spare and f"{ELLIPSIS}1" not in names:
        raise pattern.error("einsum's output needs `...`, since its inputs have axes there", pattern.output)
    return names


def einsum(pattern: str, /, *operands: Any, dtype: DType = None) -> Tensor:
    """As in NumPy: `einsum("bij,bjk->bik", a, b)` multiplies, and sums along the axes that the output lacks."""
    parsed = parse("einsum", pattern)
    if len(parsed.inputs) != len(operands):
        raise parsed.error(f"einsum's pattern is for {len(parsed.inputs)} tensors, and it got {len(operands)}")
    inputs, factors = [], []
    lengths: dict[str, int] = {}
    keeps_halves = len(operands) > 1 and linalg.is_unrounded(operands, dtype)
    for term, x in zip(parsed.inputs, _numbers("einsum", operands, None if keeps_halves else dtype), strict=True):
        letters = _letters(parsed, term)
        axes = _expanded(letters, x.ndim - len(letters) + 1)
        if len(axes) != x.ndim:
            raise parsed.error(f"einsum got shape {x.shape} for {len(axes)} axes", term)
        factors.append(_diagonal(parsed, x, axes))
        inputs.append(axes)
        for axis, length in zip(axes, x.shape, strict=True):
            if always_equal(length, 1):
                continue
            if views.broadcasts(known := lengths.get(axis.name, 1), length):
                lengths[axis.name] = length
            elif length != 1:
                shown = pattern[axis.start : axis.end]
                raise parsed.error(f"einsum got lengths {known} and {length} for `{shown}`", [axis])
    factors = [_without_broadcast_axes(factor, lengths) for factor in factors]
    return _contract("einsum", factors, _output(parsed, inputs), dtype)


def _has_whole(length: int, whole: int) -> bool:
    return length == whole if not always_equal(length, 1) else always_equal(whole, 1)


def _without_broadcast_axes(factor: _Factor, lengths: dict[str, int]) -> _Factor:
    names = [name for name in factor.names if _has_whole(factor.length([name]), lengths.get(name, 1))]
    return _Factor(factor.tensor.reshape(factor.lengths(names)), names)


def tensordot(x1: Any, x2: Any, axes: int | Sequence[Any] = 2, *, dtype: DType = None) -> Tensor:
    """Sum products along the last `axes` of `x1` and the first of `x2`, or along a pair of lists of axes."""
    a, b = _numbers("tensordot", (x1, x2), dtype)
    if not isinstance(axes, Sequence):
        count = checks.as_integer("tensordot's axes", axes, 0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ShapeError(f"tensordot's axes are a count or a pair of lists, not {axes!r}")
    left, right = checks.as_axes(axes[0], a.shape), checks.as_axes(axes[1], b.shape)
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise ShapeError(f"tensordot cannot pair axes {left} of shape {a.shape} with axes {right} of shape {b.shape}")
    first = [f"a{k}" for k in range(a.ndim)]
    second = [first[left[right.index(k)]] if k in right else f"b{k}" for k in range(b.ndim)]
    output = [name for name in first + second if (name in first) != (name in second)]
    return _contract("tensordot", [_Factor(a, first), _Factor(b, second)], output, dtype)


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    rest = x.mT[..., max(offset, 0) :, max(-offset, 0) :]
    length = min(rest.shape[-2:])
    return einsum("...ii->...i", rest[..., :length, :length])


def vecdot(x1: Any, x2: Any, axis: int = -1, *, dtype: DType = None) -> Tensor:
    """The sum of products along an axis of each. The other axes broadcast."""
    a, b = _numbers("vecdot", (x1, x2), dtype)
    own = [checks.as_axis(axis, x.shape) for x in (a, b)]
    if a.shape[own[0]] != b.shape[own[1]]:
        raise ShapeError(f"vecdot needs equal lengths along axis {axis} of shapes {a.shape} and {b.shape}")
    left, right = (x.transpose([*range(k), *range(k + 1, x.ndim), k]) for x, k in zip((a, b), own, strict=True))
    arithmetic.common_shape("vecdot", [left.shape, right.shape])
    if a.dtype.is_integer:
        return linalg.matmul(left[..., None, :], right[..., None], dtype=dtype)[..., 0, 0].copy()
    wide = widened(a.dtype)
    return (left.astype(wide) * right.astype(wide)).sum(-1).astype(a.dtype)
