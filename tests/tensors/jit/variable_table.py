"""Every op, layer and loss as a function of tensors with variable sizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional as F
from tests.tensors.ops.op_table import OPS, Pick

# Stand-ins for dims, in the patterns of shapes.
B, L, M = "batch", "length", "other"
ROWS, SIGNALS, IMAGES, VOLUMES = (B, L, 4), (B, 4, L), (B, 4, L, M), (B, 4, 2, L, M)


class Case(NamedTuple):
    """`function` takes a float tensor for each pattern. A `partial` is called first, to make it."""

    function: Callable
    patterns: tuple = (ROWS,)
    least: int = 0  # of the lengths. Unless it is 0, the batch is not empty either.
    most: int = 12


def case(function, *patterns, **options):
    return Case(function, patterns or (ROWS,), **options)


def layer(kind, *arguments, **options):
    return partial(kind, *arguments, **options)


def whole(x, count=None):
    """Integers, from 0 up to `count` if that is given."""
    numbers = (x.detach() * 3).astype(cb.i32)
    return numbers if count is None else numbers % count


def _from_op_table(name, op, seed):
    def function(x):
        dtype = op.dtypes[seed % len(op.dtypes)]
        return op.formula(cb, x if dtype is np.float32 else (whole(x) % 3).astype(dtype), Pick(seed))

    return case(function, least=0 if op.takes_empty else 1)


# The table picks these ops' arguments by the shape, or no one formula gives their results' shapes.
_BY_HAND = {"take", "take_along_axis", "gather", "scatter", "scatter_add", "repeat", "top_k", "squeeze", "unstack"}
_BY_HAND |= {"bitwise_left_shift", "bitwise_right_shift", "nonzero", *(name for name in OPS if "unique" in name)}
CASES = {
    f"{name} {seed}": _from_op_table(name, op, seed)
    for name, op in OPS.items()
    if name not in _BY_HAND
    for seed in range(3)
}


@cb.elementwise
def _ramp(x, length, slope):
    return x * slope if x > length / 10 else cb.sin(x) + length


@cb.custom_op
def _scaled(x, count):
    return x * count


@_scaled.backward
def _(grad, result, x, count):
    return grad * count * x.shape[0]


@cb.kernel
def _add_length(out: cb.Array[cb.f32], x: cb.Array[cb.f32], length: cb.i32, step: cb.Const[int]):
    for k in range(cb.index() * step, min(cb.index() * step + step, len(x))):
        out[k] = x[k] + length


def _added(x, length, step):
    out = cb.empty(x.size)
    _add_length.forall(-(-x.size // step))(out, x.detach().flatten(), length, step)
    return out


_tuned = cb.autotune({"step": [1, 4]}, progress=False)(_added)
_tuned_by_key = cb.autotune({"step": [1, 4]}, key=lambda x, length: x.ndim, progress=False)(_added)


def _written(x):
    y, length = x * 1, x.shape[1]
    y[:, 1::2] = 5
    y[:, : length // 2] *= x[:, length - length // 2 :]
    y[..., 0] = length
    y[..., 1] = 1 / (length + 1)
    y[x[..., 2] > 1] = -length
    y[:, :, [3, 1]] += x[..., :2]
    return y


def _written_at(x):
    y, length = x * 1, x.shape[1]
    y[:, whole(x[0, :, 0], length)] = x * 2
    y[:, [0, -1]] = length
    y[cb.arange(x.shape[0]), whole(x[:, 0, 0], length)] = x[:, -1]
    return y


def _seeded(draw):
    def function(x):
        cb.seed(1)
        return draw(x)

    return function


def _in_mixed_precision():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))

    def function(x):
        with nn.mixed_precision(model, cb.f16):
            return model(x.astype(cb.f16)).mean(1)

    return function


_INDICES = np.array([[0, -1], [1, -2]])
CASES |= {
    "shifts": case(lambda x: (whole(x) << x.shape[0], whole(x) >> whole(x, 4), x.shape[1] >> whole(x, 4))),
    "squeeze": case(lambda x: (x[:, None].squeeze(1), cb.expand_dims(x, 1), x.flatten())),
    "unstack": case(lambda x: cb.unstack(x, -1)),
    "reshape": case(lambda x: (x.reshape(-1, 2), x.mT.reshape(x.shape[0], -1), x.reshape(-1, x.shape[1], 2)), least=1),
    "rearrange": case(lambda x: cb.rearrange(x, "b l (h d) -> (b h) d l", h=2)),
    "rearrange by a size": case(lambda x: cb.rearrange(x.flatten(), "(b n) -> n b", b=x.shape[0]), least=1),
    "broadcast_to": case(
        lambda x: cb.broadcast_to(x[:, None], cb.broadcast_shapes((x.shape[1], 1, 1), x[:, None].shape))
    ),
    "take": case(lambda x: (cb.take(x, whole(x[0], x.shape[1]), 1), cb.take(x, _INDICES, 1), cb.take(x, 1)), least=2),
    "take by sizes": case(lambda x: (x[:, [0, x.shape[1] // 2]], cb.take(x, x.shape[1] - 1, 1)), least=1),
    "take_along_axis": case(lambda x: cb.take_along_axis(x, whole(x, x.shape[1]), 1), least=1),
    "gather": case(lambda x: (cb.gather(x, whole(x, 4)[:1], 2), cb.gather(x, whole(x, 4)[:, :1], 2)), least=1),
    "scatter": case(lambda x: (cb.scatter(x, whole(x, 4), -x, 2), cb.scatter(x, whole(x[..., :1], 4), x.shape[1]))),
    "scatter_add": case(lambda x: cb.scatter_add(x, whole(x, x.shape[1]), x * x, 1), least=1),
    "scatter_add of integers": case(lambda x: cb.scatter_add(whole(x), whole(x, 4), x.shape[1])),
    "index arrays": case(lambda x: x[cb.arange(x.shape[0])[:, None], whole(x[..., 0], x.shape[1])], least=1),
    "writes": case(_written),
    "writes at indices": case(_written_at, least=1),
    "one_hot of a size": case(lambda x: cb.one_hot(whole(x, x.shape[1]), x.shape[1]), least=1),
    "repeat": case(lambda x: (cb.repeat(x, 2, 1), cb.repeat(x, x.shape[1], 0), cb.repeat(x, [1, 0, 2, 1], 2))),
    "tile by a size": case(lambda x: cb.tile(x, (x.shape[1], 1, x.shape[0]))),
    "roll by a size": case(lambda x: cb.roll(x, x.shape[1] // 2, 1)),
    "top_k": case(lambda x: (cb.top_k(x, 2, 1), cb.top_k(x, x.shape[1] // 2, 1, largest=False)), least=2),
    "pad to a multiple": case(lambda x: cb.pad(x, [(0, 0), (0, -x.shape[1] % 8), (1, 0)], constant_values=x.shape[0])),
    "pad by a size": case(lambda x: [cb.pad(x, x.shape[0] - 1, mode) for mode in ("reflect", "edge", "wrap")], least=1),
    "pad with two values": case(lambda x: cb.pad(x, (x.shape[0], 1), constant_values=(1, x.shape[1]))),
    "arange": case(
        lambda x: (cb.arange(n := x.shape[1]), cb.arange(n, -1, -2), cb.arange(0, n, 0.5), cb.arange(n, 99))
    ),
    "linspace": case(lambda x: (cb.linspace(-1, 1, n := x.shape[1]), cb.linspace(n, 1 / (n + 1), n, endpoint=False))),
    "eye": case(lambda x: (cb.eye(x.shape[1]), cb.eye(*x.shape[:2], k=x.shape[0] - 2), cb.tril(x, x.shape[0] - 2))),
    "tensors of sizes": case(lambda x: (cb.tensor(x.shape), cb.asarray([[x.shape[1] / 2], [1]]), x * [*x.shape, 1])),
    "formulas of sizes": case(lambda x: (cb.clip(x, -x.shape[0], x.shape[1]), cb.where(x > 0, x.shape[1], x))),
    "math on sizes": case(lambda x: cb.maximum(x.shape[0], x[:, : cb.minimum(x.shape[1], 3)]) * cb.sqrt(x.shape[1])),
    "steps of a size": case(lambda x: (x[:, :: x.shape[0]], x[:, :: -x.shape[1]]), least=1),
    "powers of sizes": case(lambda x: (whole(x) * 2 ** x.shape[0], x ** x.shape[0], x * 0.9 ** x.shape[1])),
    "fractions of sizes": case(
        lambda x: [(k < (n := x.shape[1]) / 3, k == n / 7, n * 0.75 <= k) for k in (whole(x), whole(x) * 1.0)]
    ),
    "variances": case(lambda x: [x.var(1, correction=each) for each in (1, 0.5, 2.5)] + [whole(x).std(1)]),
    "norms": case(lambda x: [cb.vector_norm(x, 1, ord=each) for each in (math.inf, 1, 2)]),
    "matmul": case(lambda x, y: (x @ y.mT, x.mT @ x, x[..., 0] @ x.sum(0), x @ y.sum((0, 1))), ROWS, (B, M, 4)),
    "matmul of integers": case(lambda x: whole(x).mT @ whole(x)),
    "einsum": case(lambda x, y: cb.einsum("bld,bmd,bme->ble", x, y, y), ROWS, (B, M, 4)),
    "einsum's diagonal": case(lambda x: cb.einsum("ii,i,i->i", x, x.sum(0), cb.ones(1)), (L, L)),
    "uniform": case(_seeded(lambda x: x + cb.uniform(x.shape, high=x.shape[1] + 1))),
    "normal": case(_seeded(lambda x: x * cb.normal(x.shape, std=(x.shape[1] + 1) ** -0.5))),
    "bernoulli": case(_seeded(lambda x: cb.bernoulli(x.shape, p=1 / (x.shape[1] + 1)))),
    "randint": case(_seeded(lambda x: cb.randint(x.shape, low=-x.shape[0], high=x.shape[1] + 1))),
    "elementwise": case(lambda x: _ramp(x, x.shape[1], 1 / (x.shape[0] + 1))),
    "custom_op": case(lambda x: _scaled(x, x.shape[1])),
    "checkpoint": case(
        _seeded(lambda x: cb.checkpoint(lambda y, n: F.dropout(y.sum(1) * n * x.shape[0]))(x, x.shape[1]))
    ),
    "second gradient": case(cb.grad(lambda x: (cb.softmax(x, 1) ** 2).sum() + (x[:, 1:] ** 3).sum())),
    "autotune": case(lambda x: (_tuned(x, x.shape[1]), _tuned_by_key(x, x.shape[1]))),
}

_ACTIVATIONS = "CELU ELU GELU GLU SELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6"
_ACTIVATIONS += " Sigmoid SiLU Softplus Softsign Tanh Identity Flatten Dropout"
_BY_RANK = {1: SIGNALS, 2: IMAGES, 3: VOLUMES}
_BY_MODE = {"linear": SIGNALS, "trilinear": VOLUMES}
_LAYERS = [
    *(case(layer(getattr(nn, name))) for name in _ACTIVATIONS.split()),
    case(layer(nn.Softmax, 1)),
    case(layer(nn.LogSoftmax, 1)),
    case(layer(nn.Linear, 4, 3)),
    case(layer(nn.LayerNorm, 4)),
    case(layer(nn.RMSNorm, 4)),
    case(layer(nn.Unflatten, 2, (2, -1))),
    case(layer(nn.CosineSimilarity), ROWS, ROWS),
    case(layer(nn.RotaryEmbedding, 4)),
    case(layer(nn.SinusoidalEmbedding, 5)),
    case(layer(nn.GroupNorm, 2, 4), IMAGES),
    case(layer(nn.PixelShuffle, 2), IMAGES),
    case(layer(nn.Unfold, 3, 1, 1, 2), IMAGES, least=1),
    case(layer(nn.Conv2d, 4, 4, 3, padding="same", groups=4, padding_mode="reflect"), IMAGES, least=1),
    case(layer(nn.Conv2d, 4, 2, 2, padding=1, dilation=2, padding_mode="circular"), IMAGES, least=1),
    case(layer(nn.MaxPool2d, 2, 2, 1, 3, return_indices=True, ceil_mode=True), IMAGES, least=3),
    case(layer(nn.AvgPool2d, 3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGES, least=1),
    case(layer(nn.AdaptiveAvgPool2d, (None, 1)), IMAGES, least=1),
    case(layer(nn.AdaptiveMaxPool2d, (None, 1), return_indices=True), IMAGES, least=1),
    *(
        case(each, pattern, least=2 if "Norm" in each.func.__name__ else 1)
        for rank, pattern in _BY_RANK.items()
        for each in (
            layer(getattr(nn, f"Conv{rank}d"), 4, 6, 3, 2, 1, groups=2),
            layer(getattr(nn, f"ConvTranspose{rank}d"), 4, 2, 3, 2, 1, 1),
            layer(getattr(nn, f"MaxPool{rank}d"), 3, 2, 1),
            layer(getattr(nn, f"AvgPool{rank}d"), 3, 2, 1, ceil_mode=True),
            layer(getattr(nn, f"AdaptiveMaxPool{rank}d"), 3),
            layer(getattr(nn, f"AdaptiveAvgPool{rank}d"), 3),
            layer(getattr(nn, f"BatchNorm{rank}d"), 4),
            layer(getattr(nn, f"InstanceNorm{rank}d"), 4, affine=True, track_running_stats=True),
            layer(getattr(nn, f"Dropout{rank}d")),
        )
    ),
    *(
        case(layer(getattr(nn, f"{kind}Pad{rank}d"), (2, -1, 0, 3)[: 2 * rank], *more), _BY_RANK[rank], least=1)
        for kind, *more in (("Zero",), ("Constant", 2.0), ("Reflection",), ("Replication",))
        for rank in (1, 2)
    ),
    *(
        case(layer(nn.Upsample, mode=mode, **{how: value}), _BY_MODE.get(mode, IMAGES), least=1 + (value < 1))
        for mode in ("nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear")
        for how, value in (("size", 5), ("scale_factor", 2), ("scale_factor", 1.25), ("scale_factor", 0.5))
    ),
    *(case(layer(kind, 4, 3), (B, 4)) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)),
    case(layer(nn.RNN, 4, 3, nonlinearity="relu"), (L, 4), least=1, most=5),
    case(layer(nn.GRU, 4, 3, 2, dropout=0.5), (L, B, 4), least=1, most=3),
    case(layer(nn.LSTM, 4, 3, batch_first=True, bidirectional=True, proj_size=2), least=1, most=3),
    *(case(layer(kind), ROWS, ROWS) for kind in (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)),
    case(layer(nn.BCEWithLogitsLoss), ROWS, ROWS),
    case(layer(nn.KLDivLoss, reduction="batchmean", log_target=True), ROWS, ROWS),
    case(layer(nn.TripletMarginLoss, swap=True), ROWS, ROWS, ROWS),
    case(layer(nn.CrossEntropyLoss, label_smoothing=0.1), ROWS, ROWS, least=1),
    case(layer(nn.MultiheadAttention, 4, 2, batch_first=True), ROWS, (B, M, 4), (B, M, 4), least=1),
    case(layer(nn.TransformerEncoderLayer, 4, 2, 8), (L, B, 4), least=1),
    case(layer(nn.TransformerDecoderLayer, 4, 2, 8, batch_first=True), ROWS, (B, M, 4), least=1),
    case(layer(nn.Transformer, 4, 2, 1, 1, 8, 0.0, batch_first=True), ROWS, (B, M, 4), least=1),
]
for each in _LAYERS:
    made = each.function
    CASES[" ".join(map(str, [made.func.__name__, *made.args, *made.keywords.values()]))] = each


def _resized(**options):
    return case(lambda x: F.interpolate(x, **options), IMAGES, least=2)


def _attended(**options):
    def function(q, k, mask):
        given = {"attn_mask": options["attn_mask"](mask)} if "attn_mask" in options else {}
        return F.scaled_dot_product_attention(q, k, -k, **options | given)

    return case(function, (B, 2, L, 4), (B, 1 if "enable_gqa" in options else 2, M, 4), (L, M))


def _masked_heads():
    heads = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)

    def function(x, y):
        pairs = cb.repeat(x @ y.mT, 2, 0) / 9
        return heads(x, y, y, y[..., 0] > 2, attn_mask=pairs), heads(x, x, x, is_causal=True, need_weights=False)

    return function


def _cached(x):
    cache, heads = nn.KeyValueCache(1, 2, 30, 4, ragged=True), cb.stack([x, -x])[None]
    cache.append(heads, heads)
    cache.truncate(x.shape[0] // 2)
    return F.scaled_dot_product_attention(heads, *cache.append(heads, -heads)), cache.position


def _folded(x):
    return F.fold(F.unfold(x, 2, padding=1), x.shape[2:], 2, padding=1)


CASES |= {
    "mixed precision": case(layer(_in_mixed_precision)),
    "embedding": case(lambda x, table: F.embedding(whole(x, table.shape[0]), table, 0), ROWS, (M, 3), least=1),
    "rotary_embedding": case(lambda x: F.rotary_embedding(x[:, None], whole(x[..., 0]), interleaved=True)),
    "layer_norm over a size": case(lambda x: (F.layer_norm(x, x.shape[1:]), F.rms_norm(x.mT, x.shape[1]))),
    "normalize": case(lambda x: F.normalize(x)),
    "glu of a size": case(lambda x: F.glu(cb.concat([x, -x], 1), 1)),
    "pad to a size": case(lambda x: F.pad(x, (0, 0, 1, 9 - x.shape[1]))),
    "batch_norm of nothing": case(layer(nn.BatchNorm1d, 4), (B, 4, 2)),
    "pools over variable channels": case(lambda x: (F.avg_pool1d(x, 2), F.max_pool1d(x, 2)), least=1),
    "pools over whole axes": case(
        lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, (x.shape[2], 1), return_indices=True)), IMAGES, least=1
    ),
    "prelu over variable channels": case(lambda x: F.prelu(x, x.sum((0, 2)))),
    "adaptive pools to a size": case(
        lambda x: [pool(x, x.shape[0]) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)], IMAGES, least=1
    ),
    "pixel_unshuffle": case(lambda x: F.pixel_unshuffle(cb.tile(x, (2, 2)), 2), IMAGES),
    "fold": case(_folded, IMAGES, least=1),
    "aligned corners": _resized(size=(1, 7), mode="bilinear", align_corners=True),
    "antialias": _resized(size=(7, 3), mode="bicubic", antialias=True),
    "antialias by a factor": _resized(scale_factor=(0.5, 1.25), mode="bilinear", antialias=True),
    "antialias with aligned corners": _resized(scale_factor=0.5, mode="bilinear", antialias=True, align_corners=True),
    "resizing to a size": case(
        lambda x: [F.interpolate(x, (x.shape[3], 2 * x.shape[3]), mode=mode) for mode in ("nearest", "bilinear")],
        IMAGES,
        least=1,
    ),
    "resizing doubles": case(lambda x: F.interpolate(x.astype(cb.f64), scale_factor=(9.5, 1.5)), IMAGES, least=1),
    "grid_sample": case(
        lambda x, theta: F.grid_sample(x, F.affine_grid(theta, x.shape), padding_mode="reflection"),
        IMAGES,
        (B, 2, 3),
        least=1,
    ),
    "cross_entropy": case(lambda x: F.cross_entropy(x, whole(x[:, 0], 4), cb.arange(4.0) + 1), SIGNALS),
    "variable classes": case(lambda x: F.cross_entropy(x, whole(x[:, 0], x.shape[1]), label_smoothing=0.1), least=1),
    "nll_loss": case(lambda x: F.nll_loss(x, whole(x[:, 0], 4), ignore_index=1, reduction="sum"), SIGNALS),
    "binary_cross_entropy": case(lambda x, y: F.binary_cross_entropy(F.sigmoid(x / 3), F.sigmoid(y), y), ROWS, ROWS),
    "cosine_embedding_loss": case(lambda x: F.cosine_embedding_loss(x, x * x, cb.sign(x.sum(1))), (B, L)),
    "masked heads": case(layer(_masked_heads), ROWS, (B, M, 4)),
    "cache": case(_cached, (L, 4), least=1),
    "attention": _attended(),
    "causal attention": _attended(is_causal=True),
    "grouped attention": _attended(enable_gqa=True, attn_mask=lambda mask: mask),
    "masked attention": _attended(attn_mask=lambda mask: mask > -4),
}
