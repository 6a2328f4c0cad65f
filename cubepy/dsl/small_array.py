"""What a vector or a matrix is outside a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _lane(k: int) -> property:
    def get(self: SmallArray) -> Any:
        if self.ndim != 1 or k >= len(self):
            raise AttributeError(f"an array of shape {self.shape} has no `{'xyzw'[k]}`")
        return self[k]

    return property(get)


def _rebinding(name: str) -> Callable[[Any, Any], Any]:
    """`v += w` makes a new value, as in a kernel."""
    plain, in_place = getattr(operator, f"__{name}__"), getattr(np.ndarray, f"__i{name}__")
    return lambda self, other: (in_place if self.flags.writeable else plain)(self, other)


class SmallArray(np.ndarray[Any, Any]):
    """A NumPy array with named lanes. It is read-only, so a kernel can take it as a constant."""

    x, y, z, w = map(_lane, range(4))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """A result that has been broadcast over more axes or rows is a plain array."""
        if array is self:
            return self
        is_small = 0 < array.ndim <= self.ndim and max(array.shape) <= max(4, self.shape[-1] * (self.size <= 16))
        return frozen(array) if is_small else np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


for _name in "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split():  # noqa: SIM905
    setattr(SmallArray, f"__i{_name}__", _rebinding(_name))


def frozen(values: Any) -> SmallArray:
    array = np.array(values)
    array.flags.writeable = False
    return array.view(SmallArray)


def is_frozen(value: Any) -> bool:
    return type(value) is SmallArray and not value.flags.writeable


def like(operands: tuple[Any, ...], result: Any) -> Any:
    """`result` as NumPy's own functions would give it for these operands."""
    small = [operand for operand in operands if type(operand) is SmallArray]
    return max(small, key=np.ndim).__array_wrap__(np.asarray(result)) if small else result
