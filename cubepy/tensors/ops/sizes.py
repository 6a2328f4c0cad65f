"""Variable sizes as numbers in tensor ops."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.types import F32, I32, ScalarType
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import SYMBOLIC, Real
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


def _number(queue: Queue, symbol: Any, dtype: ScalarType) -> Any:
    """Floats are worked out in `dtype`."""
    if type(symbol) is Real:
        operands = (_number(queue, x, dtype).astype(dtype) if isinstance(x, SYMBOLIC) else x for x in symbol.operands)
        return symbol.function(*operands)
    creation.require_holds(I32, symbol)
    return apply(SIZE, [creation.flat_index(queue, ())], symbol)
