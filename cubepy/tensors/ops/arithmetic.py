"""Elementwise ops, with NumPy's broadcasting and the dtype rules of tensors."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.annotations import DType
from cubepy.dsl.function import func
from cubepy.dsl.ir import semantics
from cubepy.dsl.types import (
    BF16,
    BOOL,
    F16,
    F32,
    I32,
    ScalarType,
    as_dtype,
    find_dtype,
    from_storage,
    largest_float,
    overflows,
    promote,
    storage_dtype,
    to_storage,
    widened,
)
from cubepy.errors import DTypeError, RangeError, ShapeError
from cubepy.kernels.formula import identity
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import SYMBOLIC, Real, always_equal, current, python_type
from cubepy.tensors.graph import Elementwise, Saves
from cubepy.tensors.handle import active_mode
from cubepy.tensors.ops import bounds, checks, creation, overflow, sizes, views
from cubepy.tensors.ops.operators import BITS, FLOATS, INTEGERS, NEXT_BF16, NUMBERS, PRIMITIVES
from cubepy.tensors.tensor import Tensor, apply, apply_to_nodes

# By an op's name and its operands' shapes and types: its primitive, its shape, and each operand that is not
# already a tensor of that shape and the right dtype, by position and with that dtype.
_decisions: dict[tuple[Any, ...], tuple[Elementwise, Shape, list[tuple[int, ScalarType]]]] = {}
_MAX_DECISIONS = 4096

_COMPARISONS = {"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le}
_SMALLEST_F16, _BEYOND_INTEGERS = 2.0**-14, 2**65
_CHOICES = ("where", "minimum", "maximum")
_OPERAND_COUNTS = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"), 2),
    **dict.fromkeys(("and", "or", "xor", "minimum", "maximum", *_COMPARISONS, *semantics.BINARY_MATH), 2),
    **dict.fromkeys(("left_shift", "right_shift"), 2),
    **dict.fromkeys(("where", "fma"), 3),
}


CAST = Elementwise(
    "astype",
    lambda x, dtype: (x.shape, dtype),
    lambda x, dtype: x,
    lambda grad, y, x, dtype: (grad.astype(x.dtype),),
    identity,
    saves=Saves.NOTHING,
)


def cast(x: Tensor, dtype: ScalarType) -> Tensor:
    return apply(CAST, [x], dtype)


def astype(x: Tensor, dtype: DType, *, copy: bool = True, device: creation.Where = None) -> Tensor:
    """`x` as another dtype. Integers wrap, and floats saturate to integers with NaN as 0."""
    checks.require_tensor("astype", x)
    if device is not None or not copy:
        return creation.asarray(x, as_dtype(dtype), device=device, copy=copy or None)
    wanted = creation.supported_dtype(x._node.queue, dtype)
    return x.copy() if wanted is x.dtype else cast(x, wanted)


@func
def _bitcast(value: Any, like: Any) -> Any:
    return m.bitcast(value, like.dtype)


BITCAST = Elementwise(
    "bitcast",
    lambda x, like, source, target: (x.shape, target),
    lambda x, like, source, target: from_storage(to_storage(x, source).view(storage_dtype(target)), target),
    None,
    _bitcast,
)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    wanted = creation.supported_dtype(x._node.queue, dtype)
    if wanted.size != x.dtype.size or BOOL in (wanted, x.dtype):
        raise DTypeError(f"bitcast goes between numbers of one size, not from {x.dtype} to {wanted}")
    return apply(BITCAST, [x, creation.zeros_like(x, wanted)], x.dtype, wanted)


def _wide_dtype(data: Any, operands: tuple[Any, ...]) -> ScalarType | None:
    """Beside a 64-bit tensor, data is not narrowed to 32 bits on its way in."""
    wide = next((o.dtype for o in operands if isinstance(o, Tensor) and o.dtype.size == 8), None)
    if wide is None or creation.holds_symbols(data):
        return None
    own = find_dtype(creation.as_numbers(data, wide).dtype)
    return wide if own is not None and own.size == 8 and (wide.is_float or not own.is_float) else None


def as_operands(name: str, operands: tuple[Any, ...]) -> tuple[Queue, list[Any]]:
    """Tensors and Python numbers, with arrays and lists moved to the tensors' device."""
    for operand in operands:
        if isinstance(operand, Tensor):
            queue, accepted = operand._node.queue, list(operands)
            break
    else:
        raise DTypeError(f"{name} needs a tensor, not {' and '.join(type(operand).__name__ for operand in operands)}")
    for k, operand in enumerate(operands):
        if isinstance(operand, np.generic) and operand.dtype.kind in "biuf":
            accepted[k] = operand.item()
        elif isinstance(operand, SYMBOLIC):
            accepted[k] = current(operand)
        elif not isinstance(operand, (Tensor, int, float)):
            accepted[k] = creation.as_operand(queue, operand, _wide_dtype(operand, operands))
    return queue, accepted


def common_dtype(name: str, operands: list[Any]) -> ScalarType:
    """Python numbers take the tensors' dtype, unless they are of a higher kind."""
    dtype: Any = BOOL
    for operand in operands:
        own = operand.dtype if isinstance(operand, Tensor) else operand
        if isinstance(own, ScalarType):
            dtype, before = own if dtype in (own, BOOL) else promote(dtype, own), dtype
            if dtype is None:
                raise DTypeError(f"{name} cannot mix {before} and {own}. Convert one with .astype().")
    for operand in operands:
        if isinstance(operand, float | Real) and not dtype.is_float:
            dtype = F32
        elif python_type(operand) is int and dtype is BOOL:
            dtype = I32
    return dtype  # type: ignore[no-any-return]


def common_shape(name: str, shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    found: list[int] = []
    for axis in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        common = 1
        for size in axis:
            if always_equal(size, 1):
                continue
            if views.broadcasts(common, size):
                common = size
            elif size != 1:
                raise ShapeError(f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}")
        found.append(common)
    return next((shape for shape in shapes if always_equal(shape, tuple(found))), tuple(found))


def conformed(queue: Queue, operand: Any, shape: Shape, dtype: ScalarType) -> Tensor:
    if not isinstance(operand, Tensor):
        return creation.constant(queue, shape, dtype, operand)
    node = operand._node
    if node.dtype is not dtype:
        if overflow.may_become_infinite(operand, dtype):
            return overflow.converted(views.broadcast_to(operand, shape), dtype)  # in this order, the check can fuse
        operand = cast(operand, dtype)
    return (
        operand
        if node.shape is shape or always_equal(node.shape, shape)
        else apply(views.BROADCAST, (operand,), views.broadcast_shape(node.shape, shape))
    )


def promoted(name: str, given: tuple[Any, ...]) -> list[Tensor]:
    """Tensors of one dtype, each of its own shape."""
    queue, operands = as_operands(name, given)
    dtype = common_dtype(name, operands)
    return [conformed(queue, operand, getattr(operand, "shape", ()), dtype) for operand in operands]


def operate(name: str, *given: Any) -> Tensor:
    key: tuple[Any, ...] = (name,)
    mode = active_mode.get()
    sources: list[Any] = []
    parents: list[Any] = []
    for operand in given:
        if isinstance(operand, Tensor):
            state = operand if mode is None else mode.state_of(operand)
            sources.append(node := state._own_node)
            parents.append(state._own_vertex)
            key += node.shape, node.dtype
        else:
            sources.append(None)
            parents.append(None)
            key += (type(operand),)
    if (decision := _decisions.get(key)) is None:
        return _decide(key, name, given)
    primitive, shape, unlike = decision
    for k, dtype in unlike:
        if sources[k] is not None:
            operand = conformed(node.queue, given[k], shape, dtype)
            sources[k], parents[k] = operand._node, operand._vertex
        elif dtype is F16 and _is_faint(name, given[k]):
            return _decide(key, name, given)
        else:
            try:
                sources[k] = creation.constant_node(node.queue, shape, dtype, given[k])
            except RangeError:
                break
    else:
        return apply_to_nodes(primitive, tuple(sources), tuple(parents), ())
    return _decide(key, name, given)


def _stand_in(name: str, position: int, number: float, dtype: ScalarType) -> float:
    """For a number beyond a float dtype, one within it that serves this op as well. Failing that, itself."""
    sign = 1 if number > 0 else -1
    if name in ("equal", "not_equal"):
        return math.nan
    if name in _COMPARISONS:
        return sign * (math.inf if _rounds_up(name, position) == (number > 0) else largest_float(dtype))
    is_limit = name in (("minimum",) if number > 0 else ("maximum", "where"))  # or a mask
    return sign * largest_float(dtype) if is_limit else number


def _is_faint(name: str, operand: Any) -> bool:
    """Whether it is a factor or a divisor of which f16 would keep few digits, or none."""
    return name in ("multiply", "divide") and type(operand) is float and 0 < abs(operand) < _SMALLEST_F16


def _whole(name: str, position: int, number: float) -> int:
    """An integer that compares with all integers as the number does. In f32, those beyond 2**24 would be rounded."""
    if math.isnan(number):
        return _BEYOND_INTEGERS if position == 0 else -_BEYOND_INTEGERS
    number = max(-_BEYOND_INTEGERS, min(number, _BEYOND_INTEGERS))
    if name in ("equal", "not_equal"):
        return int(number) if number == int(number) else _BEYOND_INTEGERS
    return math.ceil(number) if _rounds_up(name, position) else math.floor(number)


def _rounds_up(name: str, position: int) -> bool:
    """Which way to round an operand of `<` or `<=` to the other's dtype, so that the answer stays the same."""
    return (name == "less") == (position == 1)


def _whole_power(power: Tensor, exponent: Tensor) -> Tensor:
    """A negative power of an integer is a fraction, which NumPy refuses too."""
    if bounds.bounds(exponent)[0] >= 0:
        return power
    message = f"a negative power does not fit in {power.dtype}. Convert the base with .astype(cb.f32)."
    return overflow.checked(power, exponent >= 0, message)


def _is_beyond(operand: Any, dtype: ScalarType) -> bool:
    return dtype.is_float and not isinstance(operand, Tensor) and overflows(operand, dtype)


def _holds_integers(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.dtype.is_integer


def _compared_with_real(name: str, left: Any, right: Any) -> Tensor:
    """As with `_whole`. In f32, `length * 0.3` could fall on the other side of an integer."""
    if name in ("equal", "not_equal"):
        is_equal = operate("less_equal", left, right) & operate("less_equal", right, left)
        return is_equal if name == "equal" else ~is_equal
    rounded = (
        (math.ceil if _rounds_up(name, k) else math.floor)(x) if type(x) is Real else x
        for k, x in enumerate((left, right))
    )
    return operate(name, *rounded)


def _with_symbols(name: str, queue: Queue, operands: list[Any]) -> Tensor:
    """They take the tensors' dtype as Python numbers do. Narrow types are widened first, since they may not fit."""
    if name in _COMPARISONS and Real in map(type, operands) and any(map(_holds_integers, operands)):
        return _compared_with_real(name, *operands)
    conditions = int(name == "where")
    dtype = common_dtype(name, operands[conditions:])
    wide = widened(dtype) if dtype.is_float or name in _COMPARISONS or PRIMITIVES[name][1] is FLOATS else dtype
    result = operate(name, *(sizes.filled(queue, (), wide, x) if isinstance(x, SYMBOLIC) else x for x in operands))
    return overflow.converted(result, dtype) if dtype.is_float and result.dtype is wide else result


def _decide(key: tuple[Any, ...], name: str, given: tuple[Any, ...]) -> Tensor:
    """`operate` with every check. What depends only on shapes and types is remembered under `key`."""
    primitive, takes = PRIMITIVES[name]
    count = _OPERAND_COUNTS.get(name, 1)
    if len(given) != count:
        raise DTypeError(f"{name} takes {count} operand{'s' * (count > 1)}, not {len(given)}")
    queue, operands = as_operands(name, given)
    if any(isinstance(operand, SYMBOLIC) for operand in operands):
        return _with_symbols(name, queue, operands)
    if name in _COMPARISONS and any(map(_holds_integers, operands)):
        operands = [_whole(name, k, o) if isinstance(o, float) else o for k, o in enumerate(operands)]
    conditions = int(name == "where")
    dtype = common_dtype(name, operands[conditions:])
    if takes is FLOATS and not dtype.is_float:
        dtype = F32
    elif (dtype.is_bool and takes in (NUMBERS, INTEGERS)) or (dtype.is_float and takes in (BITS, INTEGERS)):
        raise DTypeError(f"{name} takes {takes}, not {dtype}. Convert with .astype().")
    if name == "nextafter" and dtype is BF16:
        primitive = NEXT_BF16
    if name == "pow" and not isinstance(operands[1], Tensor):
        if operands[1] in (2, 3) and dtype is operands[0].dtype:
            return operands[0] * operands[0] * operands[0] if operands[1] == 3 else operands[0] * operands[0]  # type: ignore[no-any-return]
        dtype = F32 if operands[1] < 0 and not dtype.is_float else dtype
    shape = common_shape(name, [operand.shape for operand in operands if isinstance(operand, Tensor)])
    if name in _COMPARISONS and dtype.is_integer and any(type(o) is int and not dtype.holds(o) for o in operands):
        # Every element is on the same side of such a number as 0 is.
        sides = [0 if isinstance(o, Tensor) else 1 if o > 0 else -1 for o in operands]
        return creation.constant(queue, shape, BOOL, _COMPARISONS[name](*sides))
    dtypes = [BOOL if k < conditions else dtype for k in range(count)]
    operands = [_stand_in(name, k, o, dtype) if _is_beyond(o, dtypes[k]) else o for k, o in enumerate(operands)]
    is_large = dtype.size == 2 and name not in _CHOICES and any(_is_beyond(operand, dtype) for operand in operands)
    if is_large or (dtype is F16 and any(_is_faint(name, operand) for operand in operands)):
        # The result may well fit, as that of `x / 1e6` does.
        wide = operate(name, *(o.astype(F32) if isinstance(o, Tensor) else o for o in operands))
        return overflow.converted(wide, dtype) if is_large else wide.astype(dtype)
    result = apply(primitive, [conformed(queue, o, shape, own) for o, own in zip(operands, dtypes, strict=True)])
    if name == "pow" and dtype.is_signed:
        return _whole_power(result, conformed(queue, operands[1], shape, dtype))
    numbers = [type(operand) for operand in given if not isinstance(operand, Tensor)]
    values_matter = numbers and (name == "pow" or (name in _COMPARISONS and dtype.is_integer))
    if not values_matter and {bool, int, float}.issuperset(numbers):
        if len(_decisions) >= _MAX_DECISIONS:
            _decisions.clear()
        kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in given]
        _decisions[key] = (
            primitive,
            shape,
            [(k, own) for k, own in enumerate(dtypes) if not always_equal(kinds[k], (shape, own))],
        )
    return result
