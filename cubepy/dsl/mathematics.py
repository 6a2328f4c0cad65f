"""Math that works alike on kernel values, tensors, NumPy arrays and numbers.

Inside a kernel the front end compiles these. Outside, an operand with a `_cubepy_math` method
(a tensor) takes the call, and anything else goes to NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.ir import semantics
from cubepy.dsl.small_array import like
from cubepy.dsl.types import as_dtype

ON_HOST: dict[str, Callable[..., Any]] = {
    **semantics.MATH,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "where": np.where,
    "fma": lambda a, b, c: a * b + c,
}

# The name behind each function of this module.
NAMES: dict[Callable[..., Any], str] = {}


def _function(name: str, summary: str) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        for operand in operands:
            if hasattr(operand, "_cubepy_math"):
                return operand._cubepy_math(name, *operands)
        operands = tuple(map(as_numpy, operands))
        arrays = [np.asarray(operand) for operand in operands]
        if name in semantics.FLOAT_MATH:
            dtype = np.result_type(*(o if isinstance(o, int | float) else np.asarray(o) for o in operands), 0.0)
            arrays = [array.astype(dtype, copy=False) for array in arrays]
        with np.errstate(all="ignore"):
            return like(operands, np.asarray(ON_HOST[name](*(arrays if name in semantics.MATH else operands)))[()])

    call.__name__ = call.__qualname__ = name
    call.__doc__ = summary
    NAMES[call] = name
    return call


abs = _function("abs", "The absolute value.")
sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "`1 / sqrt(x)`.")
cbrt = _function("cbrt", "The cube root.")
exp = _function("exp", "`e ** x`.")
exp2 = _function("exp2", "`2 ** x`.")
expm1 = _function("expm1", "`exp(x) - 1`, accurate near zero.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "`log(1 + x)`, accurate near zero.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
tan = _function("tan", "The tangent.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
atan2 = _function("atan2", "`atan2(y, x)`: the angle of the point (x, y).")
hypot = _function("hypot", "`sqrt(x² + y²)`, without overflow.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
tanh = _function("tanh", "The hyperbolic tangent.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")
erf = _function("erf", "The error function.")
erfc = _function("erfc", "`1 - erf(x)`, accurate for large x.")
floor = _function("floor", "Round down, keeping the dtype.")
ceil = _function("ceil", "Round up, keeping the dtype.")
trunc = _function("trunc", "Round toward zero, keeping the dtype.")
round = _function("round", "Round to the nearest whole number, ties to even, keeping the dtype.")
copysign = _function("copysign", "The size of the first operand with the sign of the second.")
nextafter = _function("nextafter", "The next float after the first operand, toward the second.")
isnan = _function("isnan", "Whether a value is NaN.")
isinf = _function("isinf", "Whether a value is infinite.")
isfinite = _function("isfinite", "Whether a value is neither infinite nor NaN.")
signbit = _function("signbit", "Whether the sign bit is set, as it is for -0.0.")
minimum = _function("minimum", "The lesser of two values, or NaN if either is.")
maximum = _function("maximum", "The greater of two values, or NaN if either is.")
where = _function("where", "`where(condition, a, b)`: `a` where it holds, else `b`. Both are evaluated.")
fma = _function("fma", "`a * b + c`, rounded once where the hardware can.")
count_ones = _function("count_ones", "The number of set bits in an integer's two's complement.")
leading_zeros = _function("leading_zeros", "The number of clear bits above the highest set one.")
trailing_zeros = _function("trailing_zeros", "The number of clear bits below the lowest set one.")
reverse_bits = _function("reverse_bits", "An integer with its bits in the opposite order.")


def bitcast(value: Any, dtype: DType) -> Any:
    """The same bits, read as another dtype of the same size."""
    if hasattr(value, "_cubepy_math"):
        return value._cubepy_math("bitcast", value, dtype)
    return np.asarray(value).view(as_dtype(dtype).dtype)[()]
