"""Matrix products beside cuBLAS, and attention beside PyTorch."""

import functools
import math

import numpy as np
import pytest

import cubepy as cb
from benchmarks.results import OURS, Row, Target
from benchmarks.test_throughput import on_cuda
from cubepy.nn import functional

pytestmark = [pytest.mark.headline, pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)]

DTYPES = {"f16": np.float16, "f32": np.float32}
TOLERANCES = {"f16": 1e-3, "bf16": 8e-3, "f32": 1e-5}  # of the largest element
# The batch if there is one, and then M, K and N.
SHAPES = {
    "odd": [(1000, 1000, 1000), (2047, 2049, 2051), (777, 3333, 1111)],
    "thin": [(8192, 4096, 64), (32, 4096, 4096), (128, 32768, 128), (8192, 64, 8192)],
    "batched": [(64, 512, 64, 512), (16, 1024, 1024, 1024), (384, 128, 128, 32)],
    "row": [(1, 4096, 4096), (1, 768, 32000)],
}
MATMULS = 8  # in one replay


def random(seed, shape, dtype):
    return (np.random.default_rng(seed).random(shape, np.float32) - 0.5).astype(DTYPES[dtype])


def require_matmul(found, left, right, dtype):
    """In float64, on up to 64 rows from the first to the last."""
    rows = np.unique(np.linspace(0, left.shape[-2] - 1, 64).astype(int))
    exact = left[..., rows, :].astype(np.float64) @ right.astype(np.float64)
    assert np.abs(found.numpy()[..., rows, :] - exact).max() < TOLERANCES[dtype] * np.abs(exact).max()


@pytest.mark.parametrize(("dtype", "target"), [("f16", 0.42), ("f32", 0.9)])
def test_square(compare, torch, small, dtype, target):
    size = 64 if small else 4096
    left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(DTYPES[dtype])
    a, b = cb.tensor(left), cb.tensor(right)
    require_matmul(a @ b, left, right, dtype)
    peer = on_cuda(torch, "cuBLAS", lambda a, b: a @ b, left, right)
    options = {"repeats": 20 if dtype == "f16" else 10, "work": 2 * size**3 / 1e12, "unit": "TFLOP/s"}
    compare(f"matmul {size}, {dtype}", lambda: cb.realize(a @ b), peer, target=target, **options)


def test_square_in_bf16(compare, gpu, small):
    size = 64 if small else 4096
    drawn = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    (a, b), (x, y) = ([cb.tensor(each, dtype) for each in drawn] for dtype in (cb.bf16, cb.f16))
    require_matmul(a @ b, a.numpy(), b.numpy(), "bf16")
    peer, target = ("our f16", lambda: cb.realize(x @ y), gpu.sync), 0.9 if "bf16_fragments" in gpu.features else None
    options = {"repeats": 20, "work": 2 * size**3 / 1e12, "unit": "TFLOP/s"}
    compare(f"matmul {size}, bf16", lambda: cb.realize(a @ b), peer, target=target, **options)


@pytest.mark.parametrize(
    "sizes",
    [pytest.param(each, id=f"{family}-{'x'.join(map(str, each))}") for family in SHAPES for each in SHAPES[family]],
)
@pytest.mark.parametrize(("dtype", "target"), [("f16", 0.4), ("f32", 0.7)])
def test_other_shapes(compare, torch, small, sizes, dtype, target):
    """Both sides replay, since Python takes longer than the smallest of these."""
    *batch, rows, depth, columns = [size // 64 + 1 for size in sizes] if small else sizes
    left, right = random(0, (*batch, rows, depth), dtype), random(1, (*batch, depth, columns), dtype)
    first, b = cb.tensor(left), cb.tensor(right)
    lefts = [first * 2**power for power in range(MATMULS)]  # or equal products could be computed once
    cb.realize(*lefts)
    replayed = cb.jit(lambda b: [a @ b for a in lefts])  # with no argument, they would be folded as constants
    products = functools.partial(replayed, b)
    products()
    require_matmul(products()[0], left, right, dtype)
    assert sum(kernel.endswith(("_matmul", "_gemv")) for kernel in replayed.plan.kernels) == MATMULS
    peer = ("cuBLAS", None, None)
    if torch is not None:
        from benchmarks.peers.pytorch import captured

        their_b = torch.from_numpy(right).cuda()
        their_lefts = [torch.from_numpy(left).cuda() * 2**power for power in range(MATMULS)]
        replay, _results = captured(lambda: [a @ their_b for a in their_lefts])
        peer = ("cuBLAS", replay, torch.cuda.synchronize)
    work = MATMULS * 2 * math.prod((*batch, rows, depth, columns)) / 1e12
    name, group = f"matmul {' x '.join(map(str, sizes))}, {dtype}", f"other matmuls, {dtype}"
    repeats = max(1, min(10, round(0.1 / work)))
    compare(name, products, peer, repeats=repeats, work=work, unit="TFLOP/s", target=target, group=group)


def test_attention(compare, report, torch, small):
    heads, tokens, width = (2, 128, 64) if small else (16, 4096, 64)
    arrays = np.random.default_rng(0).standard_normal((3, 1, heads, tokens, width), np.float32).astype(np.float16)
    attend, memory = cb.jit(functional.scaled_dot_product_attention), {}
    for length in (tokens // 2, tokens):
        parts = [cb.tensor(array[:, :, :length]) for array in arrays]
        found, memory[length] = attend(*parts).numpy(), attend.plan.memory
    rows = np.linspace(0, tokens - 1, 64).astype(int)
    query, key, value = arrays.astype(np.float64)
    weights = np.exp(query[:, :, rows] @ key.mT / math.sqrt(width))
    exact = weights @ value / weights.sum(-1, keepdims=True)
    assert np.abs(found[:, :, rows] - exact).max() < 5e-3 * np.abs(exact).max()

    def unfused(query, key, value):
        return (query * width**-0.5 @ key.mT).softmax(-1) @ value

    def fused(*parts):
        return torch.nn.functional.scaled_dot_product_attention(*parts)

    peers = on_cuda(torch, "PyTorch unfused", unfused, *arrays), on_cuda(torch, "PyTorch fused", fused, *arrays)
    name = f"attention, {tokens:,} tokens, f16"
    compare(name, lambda: attend(*parts), *peers, repeats=5, unit="ms", target=2)
    linear = "twice that of half"  # linear memory gives a ratio of 1 or more, and quadratic memory a half
    costs = {OURS: memory[tokens], linear: 2 * memory[tokens // 2]}
    report(Row(f"{name}, memory", costs, [Target((linear,), 1)], "MiB"))
