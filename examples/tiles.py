"""Softmax, layer norm, matmul and attention as tile kernels, each checked against NumPy."""

import math
from typing import Any

import numpy as np

import cubepy as cb
from cubepy import Array, Const, f16, f32


@cb.kernel
def softmax(x: Array[f32], out: Array[f32], width: Const[int]) -> None:
    i = cb.index()
    row = x[i, :width]
    shares = cb.exp(row - row.max())
    out[i, :width] = shares * (1 / shares.sum())


@cb.kernel
def layer_norm(x: Array[f32], weight: Array[f32], bias: Array[f32], out: Array[f32], width: Const[int]) -> None:
    i = cb.index()
    row = x[i, :width]
    centred = row - row.mean()
    out[i, :width] = centred * cb.rsqrt((centred * centred).mean() + 1e-5) * weight[:width] + bias[:width]


@cb.kernel
def matmul(a: Array[Any], b: Array[Any], out: Array[Any], m: Const[int], n: Const[int], depth: Const[int]) -> None:
    i, j = cb.index()
    rows, columns = slice(i * m, i * m + m), slice(j * n, j * n + n)
    total: Any = 0.0
    for k in range(0, a.shape[1], depth):
        total += cb.matmul(a[rows, k : k + depth], b[k : k + depth, columns], dtype=f32)
    out[rows, columns] = total


@cb.kernel
def attend(q: Array[f16], k: Array[f16], v: Array[f16], out: Array[f16], size: Const[int]) -> None:
    head, block = cb.index()
    rows = slice(block * 64, block * 64 + 64)
    queries = q[head, rows, :size]
    peak, weight, total = -math.inf, 0.0, 0.0
    for start in range(0, k.shape[1], 64):
        keys = slice(start, start + 64)
        scores = cb.matmul(queries, k[head, keys, :size].T, dtype=f32) / math.sqrt(size)
        highest = cb.maximum(peak, scores.max(axis=1, keepdims=True))
        shares, fade = cb.exp(scores - highest), cb.exp(peak - highest)
        weight = weight * fade + shares.sum(axis=1, keepdims=True)
        total = total * fade + cb.matmul(shares.astype(f16), v[head, keys, :size], dtype=f32)
        peak = highest
    out[head, rows, :size] = total / weight


def numpy_softmax(x: Any) -> Any:
    shares = np.exp(x - x.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def main() -> None:
    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.standard_normal((100, 1000), np.float32), rng.standard_normal((2, 1000), np.float32)
    out = np.empty_like(x)
    softmax.tiles(100)(x, out, 1024)
    np.testing.assert_allclose(out, numpy_softmax(x), rtol=1e-5)

    layer_norm.tiles(100)(x, weight, bias, out, 1024)
    normalized = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(out, normalized * weight + bias, atol=1e-5)

    product = np.empty((100, 100), np.float32)
    matmul.tiles(2, 2)(x, out.T, product, 64, 64, 16)
    np.testing.assert_allclose(product, x.astype(np.float64) @ out.T, atol=1e-3)

    q, k, v = rng.standard_normal((3, 2, 100, 32)).astype(np.float16)
    attended = np.empty_like(q)
    attend.tiles(2, 2)(q, k, v, attended, 32)
    np.testing.assert_allclose(attended, numpy_softmax(q.astype(np.float64) @ k.mT / math.sqrt(32)) @ v, atol=2e-3)
    print(f"softmax, layer norm, matmul and attention agree with NumPy on {cb.device().name}")


if __name__ == "__main__":
    main()
