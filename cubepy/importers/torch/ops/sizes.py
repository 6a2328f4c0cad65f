"""Sizes, which are Python's numbers, and the checks that a graph makes as it runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import I32
from cubepy.errors import ShapeError
from cubepy.importers.torch.graph import Check, Kind, Op
from cubepy.importers.torch.registry import OPS, op
from cubepy.runtime.replay.capture import capturing
from cubepy.runtime.sizes.symbols import maximum, minimum
from cubepy.tensors import Tensor


def _extreme(of_sizes: Callable[..., Any], of_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: (of_tensors if any(isinstance(each, Tensor) for each in numbers) else of_sizes)(*numbers)


def _truncated(number: Any) -> Any:
    return number.astype(I32) if isinstance(number, Tensor) else math.trunc(number)


# By PyTorch's names. Each takes a variable size too.
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "pos", "abs")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "xor")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "log2", "isfinite", "isnan")},
    **dict.fromkeys(("sym_sqrt", "_sym_sqrt", "sqrt"), lambda number: number**0.5),
    "round": round,
    "sym_max": _extreme(maximum, m.maximum),
    "sym_min": _extreme(minimum, m.minimum),
    "sym_sum": sum,
    "sym_not": lambda truth: truth == 0,
    **dict.fromkeys(("sym_int", "trunc"), _truncated),
    "sym_float": lambda number: number,  # which keeps a quotient of sizes exact, and changes no result
    "sym_ite": lambda truth, a, b: m.where(truth, a, b) if isinstance(truth, Tensor) else a if truth else b,
}
OPS.update({f"python.{name}.default": Op(each, Kind.MOVES, frozenset()) for name, each in ARITHMETIC.items()})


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
    """A plan cannot read it, so there it stays a tensor, which serves for all but a size."""
    return x.item() if capturing.get() is None else x.detach().reshape(())


@op("_assert_scalar _assert_async.msg _assert_async.default", Kind.MOVES)
def require(condition: Any, message: str = "") -> Check | None:
    problem = f"the model cannot take these inputs. {message}"
    if isinstance(condition, Tensor):
        return Check(condition.reshape(()) != 0, problem)
    if not condition:
        raise ShapeError(problem)
    return None


@op("sym_constrain_range sym_constrain_range_for_size", Kind.MOVES)
def require_range(size: Any, *, min: int | None = None, max: int | None = None) -> Check | None:
    return require((min is None or size >= min) & (max is None or size <= max), f"A size is not from {min} to {max}.")


@op("_assert_tensor_metadata", Kind.MOVES)
def dtype_check(*args: Any) -> None:
    """The graph's own dtypes are static, and were checked when it was traced."""
