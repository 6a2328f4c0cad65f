"""Variable sizes as numbers in tensor ops."""

from __future__ import annotations

import operator
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F32, I32, ScalarType
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import INTEGERS, SYMBOLIC, Real, lowest, python_type
from cubepy.tensors.graph import Rearranging
from cubepy.tensors.ops import creation, overflow, views
from cubepy.tensors.tensor import Tensor, apply

# Of an element's flat index, which kernels work out from the layout. So it reaches them as that layout's offset.
SIZE = Rearranging(
    "size", lambda zero, size: ((), I32), lambda zero, size: size, None, lambda _, size: Layout((), (), size)
)


def filled(queue: Queue, shape: Shape, dtype: ScalarType, symbol: Any) -> Tensor:
    """As `creation.constant`."""
    if dtype.is_integer and type(symbol) is not Real:
        creation.require_holds(dtype, symbol)
    value = _number(queue, symbol, dtype if dtype.is_float and dtype.size == 8 else F32)
    return views.broadcast_to(overflow.converted(value, dtype), shape)


def _is_ratio(top: Any, bottom: Any) -> bool:
    return isinstance(top, INTEGERS) and isinstance(bottom, INTEGERS) and lowest(bottom) > 0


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


def _number(queue: Queue, symbol: Any, dtype: ScalarType) -> Any:
    """Floats are worked out in `dtype`."""
    if type(symbol) is Real:
        operands = (_number(queue, x, dtype).astype(dtype) if isinstance(x, SYMBOLIC) else x for x in symbol.operands)
        if symbol.function is operator.truediv and _is_ratio(*symbol.operands):
            from cubepy.tensors.ops import quotients  # which needs ops that need this module

            # So that `length / 3` is whole wherever Python's is.
            top, bottom = (creation.as_operand(queue, x, dtype) for x in symbol.operands)
            return quotients.nearest_quotient(top, bottom)
        return symbol.function(*operands)
    creation.require_holds(I32, symbol)
    return apply(SIZE, [creation.flat_index(queue, ())], symbol)
