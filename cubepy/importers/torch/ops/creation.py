"""Ops that make tensors, random ones too, and conversions."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.mathematics import log1p, where
from cubepy.dsl.types import F32, I32, I64, ScalarType
from cubepy.importers.torch.dtypes import is_wide
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.registry import Unsupported, op
from cubepy.nn.layers.dropout import masked
from cubepy.runtime.device import queue_of
from cubepy.runtime.sizes.symbols import python_type
from cubepy.tensors import Tensor
from cubepy.tensors.ops import arithmetic, creation, distributions, grids, sorting, views


def _for_numbers(dtype: ScalarType, *numbers: Any) -> ScalarType:
    return I32 if dtype is I64 and not any(is_wide(n) or isinstance(n, float) for n in numbers) else dtype


@op("full")
def full(shape: list[int], value: Any, *, dtype: ScalarType) -> Tensor:
    value = math.trunc(value) if dtype.is_integer and isinstance(value, float) else value
    return creation.full(shape, value != 0 if dtype.is_bool else value, _for_numbers(dtype, value))


@op("full_like fill.Scalar", Kind.MOVES)
def full_like(x: Tensor, value: Any, *, dtype: ScalarType) -> Tensor:
    return full(list(x.shape), value, dtype=dtype)


@op("scalar_tensor")
def scalar(value: Any, *, dtype: ScalarType) -> Tensor:
    return full([], value, dtype=dtype)


@op("empty.memory_format empty_strided empty_permuted _efficientzerotensor")
def empty(shape: list[int], order: Any = None, *, dtype: ScalarType) -> Tensor:
    return full(shape, 0, dtype=dtype)


@op("arange.start_step")
def arange(start: Any, stop: Any, step: Any, *, dtype: ScalarType) -> Tensor:
    if dtype is I64 and type(start) is type(step) is int and (start, step) == (0, 1) and python_type(stop) is int:
        return creation.flat_index(queue_of(None), (stop,))  # which `shapes.iota_axis` knows
    if dtype.is_integer:
        start, stop, step = (math.trunc(each) if isinstance(each, float) else each for each in (start, stop, step))
    return grids.arange(start, stop, step, dtype=_for_numbers(dtype, start, stop))


@op("prims::iota")
def iota(length: int, *, start: int, step: int, dtype: ScalarType) -> Tensor:
    return arange(start, start + length * step, step, dtype=dtype)


@op("alias clone lift_fresh lift_fresh_copy _to_copy prims::convert_element_type", Kind.MOVES, is_view=True)
def same(x: Tensor, dtype: Any = None) -> Tensor:
    """The step converts it, as it does every result."""
    return x


@op("detach", Kind.MOVES, is_view=True)
def detach(x: Tensor) -> Tensor:
    return x.detach()


@op("copy", Kind.MOVES)
def copy(target: Tensor, source: Any, non_blocking: bool, *, dtype: ScalarType) -> Tensor:
    if not isinstance(source, Tensor):
        return full_like(target, source, dtype=dtype)
    return views.broadcast_to(source.reshape(source.shape[max(source.ndim - target.ndim, 0) :]), target.shape)


def _require_one_size(node: Any) -> dict[str, Any]:
    before, after = node.args[0].meta["val"].dtype, node.args[1]
    if before.itemsize != after.itemsize or before.itemsize == 8:
        raise Unsupported(f" from {before} to {after}")
    return {}


@op("view.dtype view_copy.dtype", Kind.MOVES, prepare=_require_one_size)
def bitcast(x: Tensor, dtype: ScalarType) -> Tensor:
    return arithmetic.bitcast(x if x.dtype.size == dtype.size else x.astype(F32), dtype)


@op("rand rand.generator")
def uniform(shape: list[int], *, dtype: ScalarType) -> Tensor:
    return distributions.uniform(shape, dtype=dtype)


@op("randn randn.generator")
def normal(shape: list[int], *, dtype: ScalarType) -> Tensor:
    return distributions.normal(shape, dtype=dtype)


@op("rand_like uniform", Kind.MOVES)
def uniform_like(x: Tensor, low: float = 0.0, high: float = 1.0, *, dtype: ScalarType) -> Tensor:
    return distributions.uniform(x.shape, low=low, high=high, dtype=dtype)


@op("randn_like normal_functional", Kind.MOVES)
def normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0, *, dtype: ScalarType) -> Tensor:
    return distributions.normal(x.shape, mean=mean, std=std, dtype=dtype)


@op("prims::normal")
def scaled_normal(shape: list[int], *, mean: float, std: float, dtype: ScalarType) -> Tensor:
    return distributions.normal(shape, mean=mean, std=std, dtype=dtype)


@op("randint.low")
def integers(low: int, high: int, shape: list[int]) -> Tensor:
    return distributions.randint(shape, low=low, high=high)


@op("randint.default")
def integers_below(high: int, shape: list[int]) -> Tensor:
    return integers(0, high, shape)


@op("randint_like.default randint_like.low_dtype", Kind.MOVES)
def integers_like(x: Tensor, *ends: int) -> Tensor:
    return integers(0 if len(ends) == 1 else ends[0], ends[-1], list(x.shape))


@op("multinomial")
def multinomial(weights: Tensor, count: int, replaces: bool) -> Tensor:
    """Each weight runs an exponential clock at its own rate, and the first to ring are drawn."""
    rates = weights.detach()[..., None, :]
    waits = -log1p(-distributions.uniform((*rates.shape[:-2], count if replaces else 1, rates.shape[-1])))
    times = where(rates > 0, waits / rates, math.inf)
    return times.argmin(-1) if replaces else sorting.top_k(times[..., 0, :], count, largest=False).indices


@op("randperm.default")
def permutation(length: int) -> Tensor:
    return sorting.argsort(distributions.randint((length,), high=I32.highest))


@op("bernoulli.default bernoulli.p bernoulli.Tensor")
def bernoulli(x: Tensor, p: Any = None) -> Any:
    return distributions.uniform(x.shape) < (x if p is None else p)


@op("native_dropout", Kind.MOVES)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x, creation.ones(x.shape, bool)
    is_kept = distributions.uniform(x.shape) >= p
    return masked(x, is_kept, 1 / (1 - p) if p < 1 else 0.0), is_kept
