"""Fused attention against its definition in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.attention import decode, fragments, registers, tiles
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.nn.functional import scaled_dot_product_attention
from tests.kernels.forcing import for_hardware, fragment_tilings, patched, slow


def by_definition(query, key, value, mask=None, is_causal=False):
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


def require_attention(query, key, value, dtype, mask=None, is_causal=False):
    operands = [cb.tensor(each, dtype) for each in (query, key, value)]
    expected = by_definition(*(x.numpy().astype(np.float64) for x in operands), mask, is_causal)
    attend = cb.jit(scaled_dot_product_attention)
    result = attend(*operands, None if mask is None else cb.tensor(mask), is_causal=is_causal)
    np.testing.assert_allclose(result.numpy(), expected, atol={cb.f32: 2e-5, cb.f16: 3e-3, cb.bf16: 2e-2}[dtype])
    return attend.plan


def drawn(rng, queries, keys, features=16, values=16):
    return [rng.standard_normal((2, 2, *shape)) for shape in ((queries, features), (keys, features), (keys, values))]


@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (19, 37)])
def test_one_query_and_many(library_device, rng, queries, keys):
    require_attention(*drawn(rng, queries, keys, 8, 20), cb.f32)


@pytest.mark.parametrize(
    ("kind", "dtype", "values"), [("causal", cb.f32, 4), ("padding", cb.f16, 128), ("added", cb.f32, 24)]
)
def test_decoding_with_masks_and_scores_that_keep_rising(gpu, rng, kind, dtype, values):
    query, key, value = drawn(rng, 3, 300, 8, values)
    query[..., 0], key[..., 0] = (-1, 0, 1), np.arange(300) / 16
    padding = rng.random((2, 1, 1, 300)) < 0.5
    padding[0, ..., :140], padding[1] = False, False
    mask = {"causal": None, "padding": padding, "added": 3 * rng.standard_normal((3, 300), np.float32)}[kind]
    plan = require_attention(query, key, value, dtype, mask, is_causal=kind == "causal")
    is_split = kind != "causal" and gpu.limits.hardware.cores > 100  # a small GPU is full without that
    assert plan.kernels == ("decode_attention: attention", "merge_attention: attention")[: 1 + is_split]


@pytest.mark.parametrize(("keys", "features", "values"), [(100, 128, 12), (2200, 4, 4)])
def test_one_query_whose_units_take_several_steps(vulkan, rng, keys, features, values):
    query, key, value = drawn(rng, 1, keys, features, values)
    query[..., 0], key[..., 0] = 3, np.linspace(0, 9, keys)
    require_attention(query, key, value, cb.f32)


def require_cached(rng, queries, dtype, features=16, capacity=200):
    """Rows that hold different numbers of tokens, with NaN beyond them, and two of the query's heads for each."""
    query, key, value = (cb.tensor(x, dtype) for x in drawn(rng, queries, capacity, features, features))
    query, lengths = cb.concat([query, -query], 1), np.array([queries, capacity - 61])
    cache = cb.nn.KeyValueCache(2, 2, capacity, features, dtype=dtype, ragged=True)
    is_stale = np.arange(capacity)[:, None] >= lengths[:, None, None, None] - queries
    cache.append(*(cb.where(is_stale, cb.nan, x) for x in (key, value)))
    cache.truncate(lengths - queries)
    new = [cb.stack([x[row, :, end - queries : end] for row, end in enumerate(lengths)]) for x in (key, value)]
    attend = cb.jit(lambda q, k, v: scaled_dot_product_attention(q, *cache.append(k, v), enable_gqa=True))
    result, (query, key, value) = attend(query, *new).numpy(), (x.numpy().astype(float) for x in (query, key, value))
    for row, end in enumerate(lengths):
        seen = (x[row, :, :end].repeat(2, 0) for x in (key, value))
        expected = by_definition(query[row], *seen, np.tri(queries, end, end - queries, bool))
        np.testing.assert_allclose(result[row], expected, atol={cb.f32: 2e-5, cb.f16: 3e-3, cb.bf16: 2e-2}[dtype])
    assert not any("filled" in name for name in attend.plan.kernels)
    return " ".join(attend.plan.kernels)


@pytest.mark.parametrize("queries", [3, 19])
def test_a_cache_is_read_only_as_far_as_it_is_filled(library_device, rng, queries):
    require_cached(rng, queries, cb.f32)


@pytest.mark.parametrize(("queries", "features", "kernel"), [(1, 256, "decode"), (19, 6, "block")])
def test_a_cache_with_many_features_or_odd_ones(vulkan, rng, queries, features, kernel):
    assert f"{kernel}_attention" in require_cached(rng, queries, cb.f32, features)


@pytest.mark.parametrize(
    ("queries", "method"), [(1, decode.Tiling(256, 16, 8)), (19, registers.Tiling(4)), (19, tiles.Tiling(8))], ids=str
)
def test_each_kernel_reads_a_cache(vulkan, rng, queries, method):
    with patched(heuristics, "choose", lambda *_: method):
        require_cached(rng, queries, cb.f32)


@pytest.mark.slow
def test_the_matrix_units_read_a_cache(vulkan, rng):
    tiling = fragments.Tiling(fragment_tilings(vulkan)[0].fragment, vulkan.limits.plane_size, 4, 2)
    with patched(heuristics, "fragment_tiling", lambda *_: tiling):
        assert "fragment_attention" in require_cached(rng, 37, cb.f16)


@pytest.mark.parametrize("queries", [1, 19])
def test_grouped_heads_are_not_copied(vulkan, rng, queries):
    query, key, value = drawn(rng, queries, 37)
    query = np.concatenate([query, -query, 2 * query], 1)
    attend = cb.jit(lambda *given: scaled_dot_product_attention(*given, enable_gqa=True))
    expected = by_definition(query, key.repeat(3, 1), value.repeat(3, 1))
    np.testing.assert_allclose(attend(query, key, value).numpy(), expected, atol=2e-5)
    assert len(attend.plan.kernels) == 1


@pytest.mark.parametrize("dtype", [cb.f32, slow(cb.f16)], ids=str)
@pytest.mark.parametrize("kind", ["causal", "padding", "added"])
def test_masks(vulkan, rng, dtype, kind):
    padding = rng.random((2, 1, 1, 75)) < 0.5
    padding[0, ..., :40], padding[1] = False, False  # keys that start late, and none at all
    mask = {"causal": None, "padding": padding, "added": 3 * rng.standard_normal((45, 75), np.float32)}[kind]
    require_attention(*drawn(rng, 45, 75), dtype, mask, is_causal=kind == "causal")


@pytest.mark.parametrize(
    "shape", [heuristics.FRAGMENT_SHAPES[0], *map(for_hardware, heuristics.FRAGMENT_SHAPES[1:])], ids=str
)
def test_each_tiling_with_scores_that_keep_rising(vulkan, rng, shape):
    fragment = fragment_tilings(vulkan)[0].fragment
    query, key, value = drawn(rng, 37, 200, 32, 48)
    query[..., 0], key[..., 0] = np.linspace(-1, 9, 37), np.arange(200) / 4
    tiling = fragments.Tiling(fragment, vulkan.limits.plane_size, *shape)
    with patched(heuristics, "fragment_tiling", lambda *_: tiling):
        assert require_attention(query, key, value, cb.f16).kernels[0].startswith("fragment_attention")


@pytest.mark.slow
def test_a_nan_spoils_only_the_queries_that_see_it(vulkan, rng):
    for dtype in (cb.f32, cb.f16):
        query, key, value = drawn(rng, 45, 75)
        key[0, 0, 20, 3] = np.nan
        result = scaled_dot_product_attention(*(cb.tensor(x, dtype) for x in (query, key, value)), is_causal=True)
        is_spoiled = np.zeros(result.shape, bool)
        is_spoiled[0, 0, 20:] = True
        np.testing.assert_array_equal(np.isnan(result.numpy()), is_spoiled)


def test_memory_is_linear_in_the_length(vulkan, rng):
    short, long = (require_attention(*drawn(rng, length, length), cb.f32).memory for length in (128, 512))
    assert long <= 4 * short


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads first", "tokens first"])
def test_the_result_lies_as_the_query_does(gpu, rng, order):
    x = rng.standard_normal((2, 3, 5, 8))
    stored = cb.tensor(x.transpose(order))
    attend = cb.jit(lambda x: scaled_dot_product_attention(*[x.transpose(order)] * 3).transpose(order))
    weights = np.exp(x @ x.mT / np.sqrt(8))
    expected = weights / weights.sum(-1, keepdims=True) @ x
    np.testing.assert_allclose(attend(stored).numpy().transpose(order), expected, atol=2e-5)
    assert len(attend.plan.kernels) == 1
