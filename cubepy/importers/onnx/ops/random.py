"""Random ops, which follow `cb.seed`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.errors import UnsupportedOnnxError
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.registry import Call, op, scalar
from cubepy.importers.onnx.values import CODES, Value, read_back
from cubepy.nn.layers.dropout import masked
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, cumulative, distributions, statistics

# A `seed` names the numbers of another runtime's generator, which these cannot repeat.
_RANDOM: dict[str, Any] = {"folds": False, "is_opaque": True, "refuses": ("seed",)}


@op("RandomUniform", **_RANDOM)
def uniform(*, shape: Sequence[int], dtype: int, low: float, high: float, call: Call) -> Tensor:
    return distributions.uniform(shape, low=low, high=high, dtype=call.place.dtype(dtype))


@op("RandomNormal", **_RANDOM)
def normal(*, shape: Sequence[int], dtype: int, mean: float, scale: float, call: Call) -> Tensor:
    return distributions.normal(shape, mean=mean, std=scale, dtype=call.place.dtype(dtype))


@op("RandomUniformLike", inspects=(0,), **_RANDOM)
def uniform_like(x: Tensor, *, dtype: int = 0, call: Call, **attributes: Any) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or CODES[x.dtype], call=call, **attributes)


@op("RandomNormalLike", inspects=(0,), **_RANDOM)
def normal_like(x: Tensor, *, dtype: int = 0, call: Call, **attributes: Any) -> Tensor:
    return normal(shape=x.shape, dtype=dtype or CODES[x.dtype], call=call, **attributes)


@op("Bernoulli", **_RANDOM)
def bernoulli(p: Tensor, *, dtype: int = 0, call: Call) -> Tensor:
    return (distributions.uniform(p.shape) < p).astype(call.place.dtype(dtype) if dtype else p.dtype)


@op("Multinomial", **_RANDOM)
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, call: Call) -> Tensor:
    ends = cumulative.cumulative_sum(statistics.softmax(wide(logits)), 1)[:, None]
    draws = distributions.uniform((len(logits), sample_size, 1)) * ends[..., -1:]
    return (ends[..., :-1] <= draws).sum(-1).astype(call.place.dtype(dtype))


@op("Dropout", folds=False)
def dropout(
    x: Tensor, ratio: Value = None, training_mode: Const[Any] = None, *, seed: Any = None, call: Call
) -> tuple[Tensor, Tensor]:
    if not scalar(training_mode):
        return x, creation.ones_like(x, bool if call.version >= 10 else x.dtype)
    if seed is not None and (ratio is None or read_back(ratio, "its `ratio`").any()):
        raise UnsupportedOnnxError(
            "training with the attribute `seed` is not supported. Remove it, and call cb.seed()."
        )
    share = 0.5 if ratio is None else call.place.tensor(ratio).astype(wide(x).dtype).reshape(())
    is_kept = distributions.uniform(x.shape) >= share
    return masked(x, is_kept, 1 / (1 - share)), is_kept
