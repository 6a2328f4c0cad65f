"""Checks a function under `dynamic_shapes=` against its plain call."""

import numpy as np

import cubepy as cb
from cubepy.tensors import trees

BATCH, LENGTH = cb.Dim("batch", max=5), cb.Dim("length", max=70)
SIZES = ((3, 7), (1, 1), (5, 70), (2, 33), (1, 4))


def arrays_in(result):
    tensors = []
    tree = trees.flatten(result, tensors)
    return tree, [x.numpy() for x in tensors]


def assert_same(found, expected, tolerance=1e-4):
    (tree, arrays), (expected_tree, expected_arrays) = arrays_in(found), arrays_in(expected)
    assert tree == expected_tree
    for array, wanted in zip(arrays, expected_arrays, strict=True):
        scale = max(1, np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0))
        np.testing.assert_allclose(array, wanted, tolerance, tolerance * scale, strict=True)


def check(function, *patterns, sizes=SIZES, dims=(BATCH, LENGTH), plans=1, dtype=np.float32, tolerance=1e-4):
    """Each pattern is an argument's shape, with dims in it. `sizes` has a number for each of `dims`, for each call."""
    rng = np.random.default_rng(0)
    fast = cb.jit(function, dynamic_shapes=[[n if isinstance(n, cb.Dim) else None for n in each] for each in patterns])
    for each in sizes:
        known = dict(zip(dims, each, strict=True))
        arrays = [(3 * rng.standard_normal([known.get(n, n) for n in shape])).astype(dtype) for shape in patterns]
        assert_same(fast(*map(cb.tensor, arrays)), function(*map(cb.tensor, arrays)), tolerance)
    traces = [each._symbols for _, each in fast._executables]
    assert len(traces) == plans, [(each.show(x), line) for each in traces for x, line in each.guards.items()]
    return fast
