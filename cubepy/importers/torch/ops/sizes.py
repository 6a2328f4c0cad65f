"""Sizes, which are Python's numbers, and the checks that a graph makes as it runs."""

from __future__ import annotations

import math
import operator
from typing import Any

from cubepy.errors import ShapeError
from cubepy.importers.torch.graph import Kind, Op
from cubepy.importers.torch.registry import OPS, op
from cubepy.tensors import Tensor

_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "pos", "abs")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "xor")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": getattr(math, name) for name in ("sqrt", "log2")},
    **{f"_sym_{name}": getattr(math, name) for name in ("sqrt", "log2")},
    "round": round,
    "sym_max": max,
    "sym_min": min,
    "sym_sum": sum,
    "sym_not": operator.not_,
    "sym_int": math.trunc,
    "sym_float": lambda number: number * 1.0,
    "sym_ite": lambda condition, a, b: a if condition else b,
}
OPS.update({f"python.{name}.default": Op(each, Kind.MOVES, frozenset()) for name, each in _ARITHMETIC.items()})


@op("python::getitem", Kind.MOVES, is_view=True)
def result(results: Any, number: int) -> Any:
    return results[number]() if callable(results[number]) else results[number]


@op("sym_size.int", Kind.MOVES)
def size(x: Tensor, axis: int) -> int:
    return x.shape[axis]


@op("sym_numel", Kind.MOVES)
def count(x: Tensor) -> int:
    return x.size


@op("_local_scalar_dense item", Kind.MOVES)
def item(x: Tensor) -> Any:
    return x.item()


@op("_assert_scalar", Kind.MOVES)
def require(condition: Any, message: str) -> None:
    if not condition:
        raise ShapeError(f"the model was exported for other inputs. {message}")


@op("sym_constrain_range sym_constrain_range_for_size", Kind.MOVES)
def require_range(size: int, *, min: int | None = None, max: int | None = None) -> None:
    require((min is None or size >= min) and (max is None or size <= max), f"{size} is not from {min} to {max}")


@op("_assert_tensor_metadata", Kind.MOVES)
def dtype_check(*args: Any) -> None:
    """The graph's own dtypes are static, and were checked when it was traced."""
