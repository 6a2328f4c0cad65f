"""Variable sizes as numbers in tensor ops."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F32, I32, ScalarType
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import (
    INTEGERS,
    SYMBOLIC,
    Real,
    as_decimal,
    as_fraction,
    highest,
    lowest,
    magnitude,
    maximum,
    minimum,
    python_type,
)
from cubepy.tensors.graph import Rearranging
from cubepy.tensors.ops import creation, overflow, views
from cubepy.tensors.tensor import Tensor, apply

_WHOLE_IN_F32 = 1 << 24
_LARGEST = 1 << 62  # that a plan's expressions can hold

# Of an element's flat index, which kernels work out from the layout. So it reaches them as that layout's offset.
SIZE = Rearranging(
    "size", lambda zero, size: ((), I32), lambda zero, size: size, None, lambda _, size: Layout((), (), size)
)


def filled(queue: Queue, shape: Shape, dtype: ScalarType, symbol: Any) -> Tensor:
    """As `creation.constant`."""
    if dtype.is_integer and type(symbol) is Real and not symbol.is_stepwise:
        symbol = math.trunc(symbol)
    if is_whole := dtype.is_integer and type(symbol) is not Real:
        creation.require_holds(dtype, symbol)
    value = _number(queue, symbol, dtype if is_whole or (dtype.is_float and dtype.size == 8) else F32)
    return views.broadcast_to(overflow.converted(value, dtype), shape)


def listed(queue: Queue, data: Any, dtype: DType) -> Tensor:
    """As `creation.tensor`, of a symbol or of nested lists with some."""
    from cubepy.tensors.ops import joining  # which needs ops that need this module

    def typical(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(typical, item))
        return python_type(item)() if isinstance(item, SYMBOLIC) else item

    def built(item: Any) -> Tensor:
        if not creation.holds_symbols(item):
            return creation.as_operand(queue, item, wanted)
        if isinstance(item, SYMBOLIC):
            return filled(queue, (), wanted, item)
        return joining.stack(list(map(built, item)))

    wanted = creation.converted(queue, typical(data), dtype)[1]
    return built(data)


def _ratio(real: Real) -> tuple[Any, Any] | None:
    """An integer and a positive one, whose quotient it is but for the rounding of doubles."""
    if real.is_stepwise and not all(isinstance(x, INTEGERS) for x in real.operands):
        return None
    top, bottom = as_fraction(real, as_decimal) or (0, 0)
    top, bottom = (top, bottom) if highest(bottom) > 0 else (-top, -bottom)
    return (top, bottom) if lowest(bottom) > 0 and max(magnitude(top), highest(bottom)) < _LARGEST else None


def _quotient(queue: Queue, top: Any, bottom: Any, dtype: ScalarType) -> Tensor:
    """It is whole wherever Python's is, which f32's own `length * 0.3` is not."""
    from cubepy.tensors.ops import quotients  # which needs ops that need this module

    def floats(*integers: Any) -> list[Tensor]:
        return [_number(queue, n, dtype).astype(dtype) for n in integers]

    if type(bottom) is int and bottom.bit_count() == 1:
        return floats(top)[0] * (1 / bottom)
    if magnitude(top) <= _WHOLE_IN_F32:
        return quotients.nearest_quotient(*floats(top, bottom))
    # The whole part, towards zero, is set apart only once `top` itself would be rounded.
    whole = (maximum(top, 0) // bottom - maximum(-top, 0) // bottom) * minimum(abs(top) // _WHOLE_IN_F32, 1)
    return floats(whole)[0] + quotients.nearest_quotient(*floats(top - whole * bottom, bottom))


def _number(queue: Queue, symbol: Any, dtype: ScalarType) -> Any:
    """In `dtype`, or in i32 if it is an integer that fits."""
    if type(symbol) is int:
        return creation.constant(queue, (), dtype, symbol)
    if type(symbol) is Real:
        if ratio := _ratio(symbol):
            return _quotient(queue, *ratio, dtype)
        operands = (_number(queue, x, dtype).astype(dtype) if isinstance(x, SYMBOLIC) else x for x in symbol.operands)
        return symbol.function(*operands)
    if (dtype.is_float or dtype.size == 8) and I32.highest < magnitude(symbol) < _LARGEST:
        high, low = (_number(queue, n, dtype).astype(dtype) for n in divmod(symbol, _WHOLE_IN_F32))
        return high * _WHOLE_IN_F32 + low
    creation.require_holds(I32, symbol)
    return apply(SIZE, [creation.flat_index(queue, ())], symbol)
