"""Chains of views address the elements that NumPy's do."""

import hypothesis.extra.numpy as npst
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cubepy.kernels.layout import Layout, Span, merge_axes
from cubepy.tensors.ops.views import _resolve


def positions(layout):
    steps = np.indices(layout.shape) * np.reshape(layout.strides, (-1,) + (1,) * len(layout.shape))
    return layout.offset + steps.sum(0)


@settings(max_examples=200)
@given(st.data())
def test_chains_of_views(data):
    shape = data.draw(npst.array_shapes(max_dims=4, max_side=4))
    expected, layout = np.arange(np.prod(shape)).reshape(shape), Layout.dense(shape)
    for _ in range(2):
        axes = data.draw(st.permutations(range(expected.ndim)))
        index = tuple(data.draw(st.slices(size)) for size in expected.transpose(axes).shape)
        expected, layout = expected.transpose(axes)[index], layout.permuted(axes)
        layout = layout.sliced(_resolve(index, layout.shape)[0])
        np.testing.assert_array_equal(positions(layout), expected)
    np.testing.assert_array_equal(positions(merge_axes([layout])[0]).ravel(), expected.ravel())
    other = tuple(data.draw(st.permutations([*expected.shape, 1])))
    if (reshaped := layout.reshaped(other)) is not None:
        np.testing.assert_array_equal(positions(reshaped), expected.reshape(other))
    else:  # NumPy has to copy too
        assert not np.shares_memory(expected.reshape(other), expected)


def test_runs_are_whole_aligned_vectors_of_neighbours(rng):
    for _ in range(300):
        shape, order = tuple(rng.choice([1, 2, 3, 4, 8], 3).tolist()), rng.permutation(3).tolist()
        spans = [Span(int(rng.choice([0, 2, 4])), int(rng.choice([1, 1, 2])), size) for size in shape]
        layout = Layout.dense((24, 22, 24)).permuted(order).sliced(spans)
        places = positions(layout)
        for axis in range(-3, 3):
            rows = np.moveaxis(places, axis, -1)
            fitting = [
                run
                for run in (8, 4, 2)
                if shape[axis] % run == 0
                and (rows.reshape(-1, run) == rows.reshape(-1, run)[:, :1] // run * run + np.arange(run)).all()
            ]
            assert layout.longest_run(axis, (8, 4, 2)) == max(fitting, default=1)
