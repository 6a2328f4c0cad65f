"""Scaled dot-product attention."""

from __future__ import annotations

from cubepy.errors import DTypeError, ShapeError
from cubepy.kernels.attention.problem import Scoring
from cubepy.kernels.layout import Shape
from cubepy.nn.arguments import as_probability
from cubepy.nn.layers.dropout import dropout
from cubepy.tensors import Tensor
from cubepy.tensors.ops.arithmetic import common_shape
from cubepy.tensors.ops.attention import attend
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.ops.composed_attention import leading_axes, repeated, wide_weights


def require_mask(name: str, mask: Tensor) -> None:
    require_tensor(name, mask)
    if mask.dtype.is_integer:
        raise DTypeError(
            f"{name} must hold bools, or floats to add to the scores, not {mask.dtype}. Compare it, as in `mask == 0`."
        )


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return common_shape("attention", list(shapes))
    except ShapeError:
        return None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    is_causal: bool,
    dropout_p: float,
    *,
    scale: float | None = None,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result and the weights. These take memory only if they are needed."""
    scoring = Scoring(max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale), bool(is_causal))
    if not need_weights:
        return attend(query, key, value, masks, scoring._replace(dropout=as_probability(dropout_p))), None
    weights = dropout(wide_weights(query, key, masks, scoring).astype(query.dtype), dropout_p)
    return weights @ repeated(value, query), weights


def _require_groups(name: str, x: Tensor, query: Tensor) -> None:
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ShapeError(f"attention needs the {name}'s heads to divide the query's, in {x.shape} and {query.shape}")


def for_each_head(name: str, x: Tensor, query: Tensor) -> Tensor:
    """The heads of a key or a value, repeated for the groups of the query's heads that share them."""
    _require_groups(name, x, query)
    return repeated(x, query)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for shapes `(..., L, E)`, `(..., S, E)` and `(..., S, V)`.

    A mask of bools is true where a query *may* see a key. `scale` is `1 / sqrt(E)` unless given. With `enable_gqa`,
    groups of the query's heads, on axis -3, share a head of the key and the value.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_tensor(f"attention's {name}", x)
        if x.ndim < 2:
            raise ShapeError(f"attention's {name} must have shape (..., length, features), not {x.shape}")
    if not query.dtype.is_float or not query.dtype == key.dtype == value.dtype:
        raise DTypeError(f"attention takes floats of one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    if query.shape[-1] != key.shape[-1]:
        raise ShapeError(f"attention's query and key must have equal features, not shapes {query.shape}, {key.shape}")
    if key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"attention's key and value must have equal lengths, not shapes {key.shape}, {value.shape}")
    if enable_gqa:
        _require_groups("key", key, query)
        _require_groups("value", value, query)
    leading = [leading_axes(x, query) if enable_gqa else x.shape[:-2] for x in (query, key, value)]
    if _broadcast(*leading) is None:
        raise ShapeError(
            f"attention cannot broadcast the leading axes of shapes {query.shape}, {key.shape} and {value.shape}. "
            "If heads share keys, pass enable_gqa=True."
        )
    if attn_mask is not None:
        require_mask("attn_mask", attn_mask)
        scores = (*common_shape("attention", leading[:2]), query.shape[-2], key.shape[-2])
        if _broadcast(attn_mask.shape, scores) != scores:
            raise ShapeError(f"attn_mask of shape {attn_mask.shape} does not broadcast to the scores' shape, {scores}")
    return attention(query, key, value, [] if attn_mask is None else [attn_mask], is_causal, dropout_p, scale=scale)[0]
