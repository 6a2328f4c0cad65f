"""A small model with custom kernels, and what it should give, in NumPy."""

from pathlib import Path

import numpy as np

import cubepy as cb
from cubepy import Array, f16, f32, i32, nn

FORMAT_1 = Path(__file__).with_name("format_1.cube")
FORMAT_2 = Path(__file__).with_name("format_2.cube")


@cb.elementwise
def softcap(v, cap):
    return cap * cb.tanh(v / cap) if v > 0 else v


@cb.kernel
def add_row_maximum(x: Array[f32]) -> None:
    """A cube for each row, which has at most 16 values."""
    row, column = cb.CUBE_POS, cb.UNIT_POS
    partial = cb.shared(f32, 16)
    partial[column] = x[row, column] if column < x.shape[1] else -cb.inf
    step = 8
    while step > 0:
        cb.sync_cube()
        if column < step:
            partial[column] = max(partial[column], partial[column + step])
        step //= 2
    cb.sync_cube()
    if column < x.shape[1]:
        x[row, column] += partial[0]


@cb.kernel
def pick(x: Array[f32], columns: Array[i32], out: Array[f32]) -> None:
    row = cb.index()
    assert columns[row] != 7, f"column {columns[row]} is 100% unlucky: {columns[row] > 0}, {f32(columns[row]) / 2}"
    out[row] = x[row, columns[row]]


@cb.kernel
def half_plane_sums(x: Array[f16]) -> None:
    x[cb.UNIT_POS] = x[cb.UNIT_POS] * f16(cb.plane_sum(1.0) / cb.PLANE_DIM) + f16(0.5)


def with_planes(x):
    half_plane_sums[1, 64](x)
    return x


class Small(nn.Module):
    def __init__(self):
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.dropout, self.fc = nn.Dropout(0.5), nn.Linear(8 * 4 * 4, 10)

    def forward(self, image, columns):
        features = nn.functional.max_pool2d(softcap(self.norm(self.conv(image)), 2.0), 2)
        scores = self.fc(self.dropout(features.reshape(len(image), -1)))
        raised, picked = scores.copy(), cb.zeros(len(image))
        add_row_maximum[len(image), 16](raised)
        pick.forall(len(image))(scores, columns, picked)
        return {"raised": raised, "picked": picked, "is_positive": scores > 0}


def _pattern(shape, phase):
    """Not from a generator, whose stream NumPy may change: the format-1 bundle holds these for ever."""
    return np.sin(phase + np.arange(np.prod(shape)) ** 2 * 0.37).reshape(shape).astype(np.float32)


WEIGHTS = {
    "conv.weight": _pattern((8, 3, 3, 3), 1) * 0.3,
    "conv.bias": _pattern((8,), 2),
    "norm.weight": _pattern((8,), 3) + 2,
    "norm.bias": _pattern((8,), 4),
    "norm.running_mean": _pattern((8,), 5),
    "norm.running_var": _pattern((8,), 6) + 2,
    "fc.weight": _pattern((10, 128), 7) * 0.1,
    "fc.bias": _pattern((10,), 8),
}


def small():
    model = Small()
    model.load_state_dict(WEIGHTS, strict=False)
    return model


def small_inputs(batch_size):
    return {"image": _pattern((batch_size, 3, 8, 8), 9), "columns": np.arange(batch_size, dtype=np.int32) * 2 - 1}


def small_outputs(image, columns):
    w = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    x = np.einsum("ncyxij,ocij->nyxo", windows, w["conv.weight"]) + w["conv.bias"]
    x = (x - w["norm.running_mean"]) / np.sqrt(w["norm.running_var"] + 1e-5) * w["norm.weight"] + w["norm.bias"]
    x = np.where(x > 0, 2 * np.tanh(x / 2), x).reshape(-1, 4, 2, 4, 2, 8).max((2, 4))
    scores = x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ w["fc.weight"].T + w["fc.bias"]
    return {
        "raised": scores + scores.max(1, keepdims=True),
        "picked": scores[np.arange(len(x)), columns],
        "is_positive": scores > 0,
    }


def assert_same(found, expected, tolerance=2e-5):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert found[name].shape == array.shape
        np.testing.assert_allclose(found[name].astype(np.float64), array, rtol=0, atol=tolerance, err_msg=name)


def export_running_total(path):
    """What `format_2.cube` was exported from: two entries, state, a dim, a branch on it, and random numbers."""
    total = cb.tensor([1.0, 2.0])

    def add(x):
        total[...] += x.sum(0) if x.shape[0] > 2 else -x.sum(0)
        return x[1:] * 2

    entries, shapes = {"add": add, "noisy": lambda: total + cb.uniform(2)}, {"add": {"x": {0: cb.Dim("rows", max=9)}}}
    cb.deploy.export(entries, {"add": np.zeros((3, 2)), "noisy": ()}, path, dynamic_shapes=shapes)
