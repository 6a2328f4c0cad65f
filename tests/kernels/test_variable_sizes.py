"""Each family of kernels under variable sizes, against NumPy's forms of the same ops on `cpu`."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.attention import fragments, registers
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.kernels.matmul.weight_formats import symmetric
from cubepy.nn import functional as F
from cubepy.tensors.ops import packing
from tests import rigs
from tests.kernels.forcing import fragment_tilings, multiplying_by, patched
from tests.tensors.jit.variable import assert_same

N, M = "n", "m"


def _with_gradients(function):
    def both(*inputs):
        return function(*inputs), cb.grad(lambda *x: cb.sin(function(*x)).sum(), tuple(range(len(inputs))))(*inputs)

    return both


def _indices(x, count):
    return (x * 1000).astype(cb.i32) % count


def _packed(x):
    codes, scales = np.arange(24 * 32).reshape(24, 32) % 13 - 6, cb.full((24, 2), 0.125, cb.f16)
    weight = packing.unpacked([cb.tensor(packing.pack(codes, 4)), scales], (24, 32), symmetric(4, 16))
    return F.linear(x, weight), F.embedding(_indices(x[:, 0], 24), weight)


def _written(x):
    y = x * 2
    y[:, x.shape[1] // 2 :] = x[:, :1]
    y[:, _indices(x[:1].sum(0), x.shape[1])] = -x
    return y


# A function, its arguments' shapes, and the most that `n` and `m` can be.
FAMILIES = {
    "elementwise": (lambda x: (x * x[:1] + x.shape[1], x.mT[::-1] * 2, x.astype(cb.f16) > 0), [(M, N)], 40, 3),
    "transposes": (lambda x: x.mT * 2, [(M, N)], 70, 70),
    "row sums": (lambda x: (x.sum(1), x.argmax(1)), [(M, N)], 150, 3),
    "column sums": (lambda x: x.mean(0), [(N, 8)], 150, 1),
    "long sums": (lambda x: x.sum(), [(N,)], 40_000, 1),
    "softmax": (lambda x: cb.softmax(x), [(M, N)], 70, 3),
    "long softmax": (lambda x: cb.log_softmax(x), [(2, N)], 20_000, 1),
    "norms": (_with_gradients(lambda x: F.layer_norm(x, 16)), [(M, N, 16)], 40, 3),
    "scan": (lambda x: cb.cumulative_sum(x, 1), [(M, N)], 300, 3),
    "sort": (lambda x: (cb.argsort(x), cb.top_k(x, x.shape[1] // 2)), [(M, N)], 150, 3),
    "gather": (_with_gradients(lambda x: x[_indices(x[:, 0].detach(), x.shape[0])]), [(N, 4)], 70, 1),
    "writes": (_written, [(M, N)], 40, 3),
    "concat": (lambda x, y: cb.concat([x, y[:, 1:], x], 1), [(2, N), (2, M)], 40, 8),
    "pools": (
        _with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1).mean() + F.adaptive_max_pool2d(x, 3)),
        [(2, 4, N, M)],
        20,
        9,
    ),
    "variable rows": (lambda x, w: cb.tanh(x @ w), [(N, 32), (32, 24)], 40, 1),
    "variable columns": (lambda x, w: x @ w.mT, [(20, 32), (N, 32)], 40, 1),
    "variable depth": (lambda x, w: x.mT @ w, [(N, 20), (N, 24)], 3000, 1),
    "variable batch": (lambda x, w: x @ w, [(M, 20, 8), (M, 8, 24)], 1, 6),
    "all variable": (lambda x, w: x @ w, [(M, N, N), (M, N, M)], 20, 3),
    "gemv": (lambda x, w: (w @ x, x @ w.mT), [(N,), (M, N)], 3000, 9),
    "fused gemv": (lambda x, w: F.rms_norm(x, 64) @ w.mT, [(1, 64), (N, 64)], 70, 1),
    "packed weights": (_packed, [(N, 32)], 20, 1),
    "convolution": (_with_gradients(lambda x, w: F.conv2d(x, w / 8, None, 2, 1)), [(2, 4, N, M), (8, 4, 3, 3)], 9, 5),
    "depthwise": (_with_gradients(lambda x, w: F.conv1d(x, w, None, 1, 1, 1, 4)), [(M, 4, N), (4, 1, 3)], 20, 2),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, -k), [(1, 2, N, 8), (1, 2, M, 8)], 20, 70),
    "attention's gradients": (
        _with_gradients(lambda q, k: F.scaled_dot_product_attention(q, k, -k, is_causal=True)),
        [(M, 2, N, 8)] * 2,
        20,
        2,
    ),
}
IN_CI = ("softmax", "scan", "sort", "writes", "pools", "variable rows")


def exhaustive(name):
    return pytest.param(name, marks=pytest.mark.exhaustive)


def check_family(function, patterns, *most, dtype=cb.f32, tolerance=1e-4, least=1):
    rng, dims = np.random.default_rng(0), [cb.Dim(name, min=least, max=n) for name, n in zip((N, M), most, strict=True)]
    named = {dim.name: dim for dim in dims}
    fast = cb.jit(lambda *x: function(*x), dynamic_shapes=[[[named.get(n) for n in each] for each in patterns]])
    sizes = [[dim.max * 2 // 3 + 1 for dim in dims], most, (1, 1), (least, most[1]), (most[0] // 9 + 1, least)]
    for each in sizes:
        known = dict(zip((N, M), each, strict=True))
        arrays = [rng.standard_normal([known.get(n, n) for n in pattern]) for pattern in patterns]
        found = fast(*(cb.tensor(x, dtype) for x in arrays))
        with rigs.open_device("cpu"):
            assert_same(found, function(*(cb.tensor(x, dtype) for x in arrays)), tolerance)
    assert [list(each._symbols.guards.values()) for _, each in fast._executables] == [[]]


@pytest.mark.parametrize("name", [k if k in IN_CI else exhaustive(k) for k in FAMILIES])
def test_on_a_gpu(vulkan, name):
    check_family(*FAMILIES[name])


@pytest.fixture(params=["cpu-audit"])
def audited(request):
    with rigs.open_device(request.param) as device:
        yield device
        device.sync()


NOT_EMPTY = ("elementwise", "row sums", "writes", "pools", "convolution", "depthwise", "gather")


SLOW_TO_AUDIT = ("convolution", "attention's gradients", "variable depth", "pools", "packed weights", "all variable")


@pytest.mark.parametrize("name", [exhaustive(k) if k in SLOW_TO_AUDIT else k for k in FAMILIES])
def test_no_unit_strays_or_races(audited, name):
    check_family(*FAMILIES[name], least=int(name in NOT_EMPTY))


@pytest.mark.parametrize(
    "patterns", [[(N, 32), (32, 24)], [(20, N), (N, 24)], [(M, 20, 16), (M, 16, N)]], ids=["rows", "depth", "columns"]
)
def test_halves_on_the_matrix_units(audited, patterns):
    with multiplying_by(fragment_tilings(audited)[-3], splits=2):
        check_family(lambda x, w: x @ w, patterns, 70, 2, dtype=cb.f16, tolerance=2e-3)


def _attended(q, k):
    return F.scaled_dot_product_attention(q, k, -k)


@pytest.mark.parametrize("method", [registers.Tiling(4), "fragments"], ids=["registers", "fragments"])
def test_attention_s_other_kernels(audited, method):
    dtype = cb.f16 if method == "fragments" else cb.f32
    if method == "fragments":
        method = fragments.Tiling(fragment_tilings(audited)[0].fragment, audited.limits.plane_size, 4, 2)
    with patched(heuristics, "choose", lambda *_: method):
        check_family(
            _attended, [(1, 1, N, 16), (1, 1, M, 16)], 20, 40, dtype=dtype, tolerance=4e-3, least=int(dtype is cb.f16)
        )


def test_halves_may_have_no_keys(audited):
    tiling = fragments.Tiling(fragment_tilings(audited)[0].fragment, audited.limits.plane_size, 4, 2)
    fast = cb.jit(_attended, dynamic_shapes=[None, {0: cb.Dim(M, min=0, max=9)}])
    with patched(heuristics, "choose", lambda *_: tiling):
        for keys in (3, 0):
            assert (fast(cb.ones((20, 16), cb.f16), cb.ones((keys, 16), cb.f16)).numpy() == -min(keys, 1)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x @ y[8:].T,
        lambda x, y: x[:, None] * (y[8:].T @ y[8:])[0],
        lambda x, y: (x[:, None] * y[8:]).sum(0),
        lambda x, y: _attended(x, y[8:]),
        lambda x, y: _attended(x[None], y[8:, None]),
        lambda x, y: _attended(x + y[8:, None], x[None]),
        lambda x, y: (x + y[8:, None]) @ (x.T * y[8:, :, None]),
    ],
)
def test_a_range_is_served_though_its_typical_problem_is_empty(audited, function):
    """Kernels are chosen at sizes where all dims are alike, and there a few rows come with no columns."""
    fast = cb.jit(function, dynamic_shapes=[{0: cb.Dim(name, max=12)} for name in (N, M)])
    for sizes in ((1, 1), (1, 12), (2, 9), (12, 2), (7, 10)):
        arrays = [np.cos(np.arange(4.0 * n)).reshape(n, 4) for n in sizes]
        found = fast(*arrays)
        with rigs.open_device("cpu"):
            assert_same(found, function(*map(cb.tensor, arrays)))
