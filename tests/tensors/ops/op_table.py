"""Every op as a formula of `m`, which is cubepy or NumPy, a tensor `x` of any shape, and seeded `pick`s."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cubepy as cb

FLOATS = (np.float32,)
NUMBERS = (np.float32, np.int32)
INTEGERS = (np.int32, np.uint32, np.int8, np.uint8)
ANY = (np.float32, np.int32, np.uint32, np.int8, np.uint8, np.float16, np.bool_)


class Pick(random.Random):
    """Arguments that suit `x`. The same seed gives both libraries the same ones."""

    def axis(self, x):
        return self.randrange(-x.ndim, x.ndim)

    def axes(self, x):
        return self.choice([None, tuple(self.sample(range(x.ndim), self.randint(0, x.ndim)))])

    def flag(self):
        return self.random() < 0.5

    def integers(self, low, high, shape):
        return np.reshape([self.randrange(low, high) for _ in range(math.prod(shape))], shape).astype(np.int32)

    def indices(self, x, axis):
        """Along `axis`, with repeats. Some other axes have length 1."""
        length, shape = x.shape[axis], [1 if self.random() < 0.3 else size for size in x.shape]
        shape[axis] = self.choice([1, 4, 7]) if length else 0
        return self.integers(-length, length, shape)


def _scattered(combine):
    def scatter(x, indices, values, axis):
        result, (indices, values) = x.copy(), np.broadcast_arrays(indices, values)
        for place in np.ndindex(indices.shape):
            target = list(place)
            target[axis] = indices[place]
            result[*target] = combine(result[*target], values[place])
        return result

    return scatter


def _argsort(x, axis=-1, descending=False):
    ranks = np.searchsorted(np.sort(x, None), x)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def _top_k(x, k, axis, largest):
    order = np.take(_argsort(x, axis, largest), range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _unique(x):
    return np.unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)


class Reference:
    """NumPy, and by their definitions the ops that it lacks or spells otherwise."""

    def __getattr__(self, name):
        return getattr(np, name)

    tensor = staticmethod(np.asarray)
    gather = staticmethod(np.take_along_axis)
    scatter = staticmethod(_scattered(lambda old, new: new))
    scatter_add = staticmethod(_scattered(np.add))
    argsort = staticmethod(_argsort)
    sort = staticmethod(lambda x, axis=-1, descending=False: np.take_along_axis(x, _argsort(x, axis, descending), axis))
    top_k = staticmethod(_top_k)
    cumulative_max = staticmethod(np.maximum.accumulate)
    cumulative_min = staticmethod(np.minimum.accumulate)
    log_softmax = staticmethod(_log_softmax)
    softmax = staticmethod(lambda x, axis: np.exp(_log_softmax(x, axis)))
    logsumexp = staticmethod(lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=keepdims)))
    vector_norm = staticmethod(np.linalg.vector_norm)
    matrix_norm = staticmethod(np.linalg.matrix_norm)
    one_hot = staticmethod(lambda labels, classes: np.eye(classes)[labels])
    bitcast = staticmethod(lambda x, dtype: x.view(dtype))
    unique_all = staticmethod(_unique)
    unique_values = staticmethod(lambda x: _unique(x)[0])
    unique_counts = staticmethod(lambda x: _unique(x)[::3])
    unique_inverse = staticmethod(lambda x: _unique(x)[:3:2])


class Op(NamedTuple):
    formula: Callable
    dtypes: tuple = ANY
    least_rank: int = 0
    takes_empty: bool = True
    is_exact: bool = True


def _reduction(name, dtypes, is_exact=True, takes_empty=True, **choices):
    def formula(m, x, pick):
        options = {option: pick.choice(values) for option, values in choices.items()}
        return getattr(m, name)(x, axis=pick.axes(x), keepdims=pick.flag(), **options)

    return Op(formula, dtypes, 0, takes_empty, is_exact)


def _along_axis(name, dtypes=ANY, is_exact=True, takes_empty=True, **choices):
    def formula(m, x, pick):
        options = {option: pick.choice(values) for option, values in choices.items()}
        return getattr(m, name)(x, axis=pick.axis(x), **options)

    return Op(formula, dtypes, 1, takes_empty, is_exact)


def _unary(name, dtypes=ANY, least_rank=0, is_exact=True):
    return Op(lambda m, x, pick: getattr(m, name)(x), dtypes, least_rank, True, is_exact)


def _binary(name, dtypes, is_exact=True):
    return Op(lambda m, x, pick: getattr(m, name)(x, m.flip(x)), dtypes, 0, True, is_exact)


def _shift(name):
    def formula(m, x, pick):
        return getattr(m, name)(x, m.tensor(pick.integers(-2, 35, x.shape).astype(x.dtype)))

    return Op(formula, INTEGERS)


def _take(m, x, pick):
    axis = pick.choice([None, pick.axis(x)])
    length = x.size if axis is None else x.shape[axis]
    return m.take(
        x, m.tensor(pick.integers(-length, length, pick.choice([(), (5,), (2, 3)]) if length else (0,))), axis
    )


def _take_along(name):
    def formula(m, x, pick):
        axis = pick.axis(x)
        return getattr(m, name)(x, m.tensor(pick.indices(x, axis)), axis)

    return Op(formula, ANY, 1)


def _scatter(name, dtypes, is_exact):
    def formula(m, x, pick):
        axis = pick.axis(x)
        indices = pick.indices(x, axis)
        values = m.take(m.flip(x), np.abs(np.arange(indices.shape[axis]) % max(x.shape[axis], 1)), axis)
        return getattr(m, name)(x, m.tensor(indices), values, axis)

    return Op(formula, dtypes, 1, True, is_exact)


def _repeat(m, x, pick):
    axis = pick.axis(x)
    counts = pick.integers(0, 4, (x.shape[axis],))
    return tuple(m.repeat(x, repeats, axis) for repeats in (m.tensor(counts), counts, pick.randrange(3)))


def _top(m, x, pick):
    axis = pick.axis(x)
    return m.top_k(x, pick.randint(0, x.shape[axis]), axis, largest=pick.flag())


def _pad(mode):
    def formula(m, x, pick):
        fills = {"constant_values": pick.choice([1, (1, 0)])} if mode == "constant" else {}
        return m.pad(x, pick.integers(0, 7, (x.ndim, 2)) // x.ndim, mode, **fills)

    return Op(formula, ANY, 1, mode == "constant")


def _search(m, x, pick):
    flat, side = x.reshape(x.size)[::2], pick.choice(["left", "right"])
    return m.searchsorted(m.sort(flat), x, side=side), m.searchsorted(flat, x, side=side, sorter=m.argsort(flat))


def _tensordot(m, x, pick):
    axes = pick.sample(range(x.ndim), pick.randint(min(x.ndim, max(x.ndim - 1, 1)), x.ndim))
    return m.tensordot(x, m.flip(x).T, (axes, [-1 - axis for axis in axes]))


def _move(m, x, pick):
    count = pick.randint(0, x.ndim)
    return m.moveaxis(x, pick.sample(range(x.ndim), count), pick.sample(range(-x.ndim, 0), count))


_FLAGS = (False, True)
OPS = {
    **{name: _binary(name, ANY) for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]},
    **{name: _binary(name, ANY) for name in ["logical_and", "logical_or", "logical_xor"]},
    **{name: _binary(name, (*INTEGERS, np.bool_)) for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]},
    **{name: _binary(name, NUMBERS, is_exact=False) for name in ["add", "subtract", "multiply", "divide"]},
    **{name: _shift(name) for name in ("bitwise_left_shift", "bitwise_right_shift")},
    **{name: _unary(name, (np.float32, *INTEGERS)) for name in ("negative", "positive", "sign", "conj", "real")},
    "floor_divide": Op(lambda m, x, pick: m.floor_divide(x, 3), NUMBERS),
    "remainder": Op(lambda m, x, pick: m.remainder(x, -3), NUMBERS, is_exact=False),
    "pow": Op(lambda m, x, pick: m.pow(x, 5), NUMBERS, is_exact=False),
    "square": _unary("square", NUMBERS, is_exact=False),
    "reciprocal": _unary("reciprocal", FLOATS, is_exact=False),
    "logaddexp": _binary("logaddexp", NUMBERS, is_exact=False),
    "logical_not": _unary("logical_not"),
    "bitwise_invert": _unary("bitwise_invert", (*INTEGERS, np.bool_)),
    "bitcast": Op(lambda m, x, pick: m.bitcast(x, np.uint32), (np.int32,)),
    "clip": Op(lambda m, x, pick: m.clip(x, pick.choice([m.flip(x) - 1, None]), pick.choice([1, None])), NUMBERS),
    "sum": _reduction("sum", NUMBERS, is_exact=False),
    "prod": _reduction("prod", NUMBERS, is_exact=False),
    "mean": _reduction("mean", NUMBERS, is_exact=False),
    **{name: _reduction(name, ANY, takes_empty=False) for name in ("max", "min")},
    **{name: _reduction(name, ANY) for name in ("any", "all", "count_nonzero")},
    **{name: _reduction(name, NUMBERS, is_exact=False, correction=(0, 1)) for name in ("var", "std")},
    "logsumexp": _reduction("logsumexp", FLOATS, is_exact=False),
    "vector_norm": _along_axis("vector_norm", NUMBERS, False, False, ord=(2, 1, 0, 3, -1, 0.5, np.inf, -np.inf)),
    "matrix_norm": Op(
        lambda m, x, pick: m.matrix_norm(x, ord=pick.choice(["fro", 1, -1, np.inf, -np.inf]), keepdims=pick.flag()),
        NUMBERS,
        least_rank=2,
        takes_empty=False,
        is_exact=False,
    ),
    **{name: _along_axis(name, takes_empty=False, keepdims=_FLAGS) for name in ("argmax", "argmin")},
    **{name: _along_axis(name, FLOATS, is_exact=False) for name in ("softmax", "log_softmax")},
    "cumulative_sum": _along_axis("cumulative_sum", (*NUMBERS, np.bool_, np.int8), False, include_initial=_FLAGS),
    "cumulative_prod": _along_axis("cumulative_prod", NUMBERS, False, include_initial=_FLAGS),
    **{name: _along_axis(name) for name in ("cumulative_max", "cumulative_min", "unstack")},
    "diff": _along_axis("diff", NUMBERS, False, n=(1, 2, 0), prepend=(1, 0)),
    **{name: _along_axis(name, descending=_FLAGS) for name in ("sort", "argsort")},
    "top_k": Op(_top, ANY, 1),
    "searchsorted": Op(_search),
    "isin": Op(lambda m, x, pick: m.isin(x, x.reshape(x.size)[::3], invert=pick.flag())),
    "nonzero": _unary("nonzero", least_rank=1),
    **{name: _unary(name) for name in ("unique_all", "unique_values", "unique_counts", "unique_inverse")},
    **{name: _unary(name) for name in ("squeeze", "zeros_like", "ones_like")},
    "full_like": Op(lambda m, x, pick: m.full_like(x, 3)),
    "matrix_transpose": _unary("matrix_transpose", least_rank=2),
    "expand_dims": Op(lambda m, x, pick: m.expand_dims(x, tuple(pick.sample(range(-x.ndim - 2, 0), 2)))),
    "flip": Op(lambda m, x, pick: m.flip(x, pick.axes(x))),
    "moveaxis": Op(_move),
    "swapaxes": Op(lambda m, x, pick: m.swapaxes(x, pick.axis(x), pick.axis(x)), ANY, 1),
    "broadcast_arrays": Op(lambda m, x, pick: m.broadcast_arrays(x[..., None], x[..., None, :]), ANY, 1),
    "meshgrid": Op(
        lambda m, x, pick: m.meshgrid(*[x.flatten()[k:5] for k in (0, 1, 3)], indexing=pick.choice(["xy", "ij"]))
    ),
    "concat": Op(lambda m, x, pick: m.concat([x, m.flip(x), x], axis=pick.choice([pick.axis(x), None])), ANY, 1),
    "stack": Op(lambda m, x, pick: m.stack([x, m.flip(x)], pick.randint(-x.ndim - 1, x.ndim))),
    "roll": Op(lambda m, x, pick: m.roll(x, (pick.randint(-9, 9), 1), pick.choice([(pick.axis(x), 0), None])), ANY, 1),
    "tile": Op(lambda m, x, pick: m.tile(x, tuple(pick.integers(0, 4, (pick.randrange(4),))))),
    "repeat": Op(_repeat, ANY, 1),
    **{f"pad {mode}": _pad(mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")},
    "tril": Op(lambda m, x, pick: m.tril(x, pick.randint(-3, 3)), ANY, 2),
    "triu": Op(lambda m, x, pick: m.triu(x, pick.randint(-3, 3)), ANY, 2),
    "take": Op(_take, ANY, 1),
    **{name: _take_along(name) for name in ("take_along_axis", "gather")},
    "scatter": _scatter("scatter", ANY, is_exact=True),
    "scatter_add": _scatter("scatter_add", (np.float32, *INTEGERS, np.bool_), is_exact=False),
    "one_hot": Op(lambda m, x, pick: m.one_hot(x % 5, 5), INTEGERS),
    "tensordot": Op(_tensordot, NUMBERS, is_exact=False),
    "vecdot": Op(lambda m, x, pick: m.vecdot(x, m.flip(x), axis=pick.axis(x)), NUMBERS, 1, is_exact=False),
    "einsum": Op(lambda m, x, pick: m.einsum("...ij,...kj->k...i", x, m.flip(x)), NUMBERS, 2, is_exact=False),
}
assert {name.split()[0] for name in OPS} <= set(cb.__all__)
