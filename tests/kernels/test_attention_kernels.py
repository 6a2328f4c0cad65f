"""Fused attention against its definition in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.attention import fragments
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
    np.testing.assert_allclose(result.numpy(), expected, atol=3e-3 if dtype is cb.f16 else 2e-5)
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


def attend_to_a_choice(where, attend, query, flags, new, old):
    """Two heads of queries share each of keys and values, which lie side by side."""
    key, value = (where(flags, new[k], old[k])[:, None] for k in (0, 1))
    return attend(query, key, value)


@pytest.mark.parametrize(
    ("flags", "tokens", "is_fused"),
    [((3, 9, 1), 1, True), ((9, 1), 1, True), ((9, 8), 1, False), ((9, 1), 9, False)],
    ids=["flags by batch", "shared flags", "flags by feature", "many new tokens"],
)
def test_decoding_reads_through_a_choice_of_one_new_token(vulkan, rng, flags, tokens, is_fused):
    query, new, old = (rng.standard_normal(shape) for shape in ((3, 2, 2, 8), (2, 3, tokens, 8), (2, 3, 9, 8)))
    chosen = rng.random(flags) < 0.3
    old[np.broadcast_to(chosen, old.shape)] = np.nan
    fast = cb.jit(lambda *given: attend_to_a_choice(cb.where, scaled_dot_product_attention, *given))
    expected = attend_to_a_choice(np.where, by_definition, query, chosen, new, old)
    np.testing.assert_allclose(fast(query, chosen, new, old).numpy(), expected, atol=2e-5)
    assert (len(fast.plan.kernels) == 1) == is_fused


def test_keys_and_values_that_are_chosen_by_different_flags(vulkan, rng):
    (query, key, value), flags = drawn(rng, 1, 9), rng.random((2, 9, 1)) < 0.5
    both = cb.tensor(flags)
    keys, values = (cb.where(both[k], cb.tensor(query), cb.tensor(x)) for k, x in enumerate((key, value)))
    expected = by_definition(query, np.where(flags[0], query, key), np.where(flags[1], query, value))
    result = scaled_dot_product_attention(cb.tensor(query), keys, values)
    np.testing.assert_allclose(result.numpy(), expected, atol=2e-5)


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
