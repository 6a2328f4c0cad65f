"""Attention's tile kernels, forward and backward, against PyTorch in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.attention import decode, registers, tiles
from cubepy.kernels.attention.blocks import Blocks
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.nn import functional as F
from cubepy.runtime.profiles import PROFILES
from tests.kernels.forcing import for_hardware, patched, slow
from tests.kernels.test_other_gpus import H100, WITH_FRAGMENTS, posing

TOLERANCES = {cb.f32: 2e-5, cb.f16: 3e-3, cb.bf16: 2e-2}  # of the largest element


def drawn(rng, queries=21, keys=37, features=8, values=8, heads=(2, 2, 2)):
    sizes = zip(heads, (queries, keys, keys), (features, features, values), strict=True)
    return [rng.standard_normal((2, *shape)) for shape in sizes]


def by_definition(torch, query, key, value, mask=None, is_causal=False, kept=1):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -np.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=bool).tril(), -np.inf)
    return torch._safe_softmax(scores, -1) * kept @ value


def with_gradients(grad, *operands, **options):
    """The operands lie tokens first, as projections give them."""
    floats = [x for x in operands if x.dtype.is_float]

    def loss(floats):
        given = [x.transpose(0, 2, 1, 3) for x in floats[:3]] + [*floats[3:], *operands[len(floats) :]]
        result = F.scaled_dot_product_attention(*given, enable_gqa=True, **options)
        return (result.astype(cb.f32) * grad).sum(), result

    (_, result), grads = cb.value_and_grad(loss, has_aux=True)(floats)
    return [result, *(x.transpose(0, 2, 1, 3) for x in grads[:3]), *grads[3:]]


def require_gradients(torch, operands, dtype=cb.f32, mask=None, dropout_p=0.0, **options):
    ours = [cb.tensor(x.transpose(0, 2, 1, 3), dtype) for x in operands]
    theirs = [torch.tensor(x.numpy().astype(float).transpose(0, 2, 1, 3), requires_grad=True) for x in ours]
    if mask is not None:
        ours.append(cb.tensor(mask))
        theirs.append(
            torch.tensor(mask if mask.dtype == bool else mask.astype(float), requires_grad=mask.dtype != bool)
        )
    (*leading, _), (_, _, keys, values) = operands[0].shape, operands[2].shape
    grad = np.random.default_rng(1).integers(-4, 5, (*leading, values)) / 4
    cb.seed(5)
    kept = torch.tensor(F.dropout(cb.ones((*leading, keys)), dropout_p).numpy())
    expected = by_definition(torch, *theirs, kept=kept, **options)
    wanted = [expected, *torch.autograd.grad(expected, [x for x in theirs if x.requires_grad], torch.tensor(grad))]
    cb.seed(5)
    step = cb.jit(lambda *given: with_gradients(*given, dropout_p=dropout_p, **options))
    names = "result", "query", "key", "value", "mask"
    for name, found, exact in zip(names, step(grad, *ours), (x.detach().numpy() for x in wanted), strict=False):
        assert (found.shape, found.dtype) == (exact.shape, dtype if name != "mask" else ours[3].dtype)
        bound = TOLERANCES[dtype] * max(1, np.abs(exact).max())
        np.testing.assert_allclose(found.numpy().astype(float), exact, atol=bound, rtol=0, err_msg=name)
    return " ".join(step.plan.kernels)


def in_small_blocks():
    return patched(heuristics, "blocks", lambda problem, features, *_, **__: Blocks(16, 8, min(features, 8)))


def test_causal_grouped_heads_on_each_device(library_device, torch, rng):
    require_gradients(torch, drawn(rng, 37, 45, heads=(4, 2, 2)), is_causal=True)


def test_dropout_draws_what_the_layer_does_in_both_passes(vulkan, torch, rng):
    require_gradients(torch, drawn(rng, 37, 21, 4, 4), dropout_p=0.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("features", [3, 16])
def test_halves_with_a_mask_and_dropout_on_each_device(gpu, torch, rng, features):
    """Odd rows of halves share words, and whole fragments go to the matrix units."""
    operands = drawn(rng, 37, 37, features, features)
    require_gradients(torch, operands, cb.f16, mask_of(rng, "padding"), dropout_p=0.3, is_causal=True)


def mask_of(rng, kind):
    if kind == "padding":
        padding = rng.random((2, 1, 1, 37)) < 0.5
        padding[0, ..., :20], padding[1] = False, False  # keys that start late, and none at all
        return padding
    added = rng.standard_normal(kind, np.float32)
    if len(kind) > 1 and kind[-2] > 1:
        added[..., 4, :] = -np.inf
    return added


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("padding", {}),
        ((2, 21, 37), {"is_causal": True}),
        ((2, 1, 1, 37), {"dropout_p": 0.5}),
        for_hardware((2, 2, 21, 37), {}),
        for_hardware((21, 1), {}),
    ],
    ids=str,
)
def test_masks_and_their_gradients(torch, rng, kind, options):
    with posing(H100), in_small_blocks():
        assert "key_value_gradients" in require_gradients(torch, drawn(rng), mask=mask_of(rng, kind), **options)


def test_a_row_under_a_huge_constant_has_equal_weights(torch, rng):
    """Its logsumexp would be the constant itself, and give each key a weight of 1."""
    mask = np.zeros((21, 37), np.float32)
    mask[3], mask[5], mask[:, 30:] = -1e30, np.finfo(np.float32).min, np.finfo(np.float32).min
    with posing(H100):
        require_gradients(torch, drawn(rng), mask=mask)


@pytest.mark.parametrize(("features", "values", "heads"), [(5, 11, (2, 1, 1)), slow(4, 4, (6, 2, 3))])
def test_uneven_features_and_groups(torch, rng, features, values, heads):
    with posing(H100), in_small_blocks():
        require_gradients(torch, drawn(rng, 21, 19, features, values, heads), is_causal=True)


@pytest.mark.parametrize(
    ("gpu_name", "dtype", "features"),
    [
        ("h100", cb.f16, 32),
        for_hardware("h100", cb.bf16, 16),
        for_hardware("h100", cb.f16, 80),
        for_hardware("h100", cb.f16, 256),
        for_hardware("h100", cb.f16, 136),
        for_hardware("arc", cb.f32, 66),
        for_hardware("mobile", cb.f16, 72),
    ],
    ids=str,
)
def test_the_first_choices(torch, rng, gpu_name, dtype, features):
    with posing({"h100": H100, "mobile": PROFILES["mobile"].limits, **WITH_FRAGMENTS}[gpu_name]):
        operands = [x[:1] for x in drawn(rng, 70, 67, features, features, (2, 1, 1))]
        assert "query_gradient" in require_gradients(torch, operands, dtype, is_causal=True)


@pytest.mark.parametrize(
    "method", [registers.Tiling(4), tiles.Tiling(8), decode.Tiling(128, 64, 1), slow(decode.Tiling(64, 16, 8))], ids=str
)
def test_each_forward_kernel_keeps_the_statistics(torch, rng, method):
    with posing(H100), patched(heuristics, "choose", lambda *_: method):
        require_gradients(torch, drawn(rng))


def test_memory_is_linear_in_the_length(vulkan):
    def memory(length):
        step, x = cb.jit(lambda *given: with_gradients(*given, dropout_p=0.3)), cb.zeros((1, length, 1, 4))
        step(cb.zeros((1, 1, length, 4)), x, x + 1, x + 2)
        return step.plan.memory

    assert memory(1024) <= 4 * memory(256) < 1024 * 1024 // 4


def test_blocks_that_a_causal_mask_hides_are_not_read(rng):
    """A weight of zero times NaN would be NaN."""
    query, key, value, grad = rng.standard_normal((4, 1, 48, 1, 5))
    value[:, -1] = key[:, -1] = query[:, 0] = np.nan
    with posing(H100), in_small_blocks():
        given = map(cb.tensor, (grad.transpose(0, 2, 1, 3), query, key, value))
        result, of_query, *_ = (x.numpy()[0, 0] for x in with_gradients(*given, is_causal=True))
        key[:, -1] = value[:, -1] = 0
        given = map(cb.tensor, (grad.transpose(0, 2, 1, 3), query, key, value))
        _, _, of_key, of_value = (x.numpy()[0, 0] for x in with_gradients(*given, is_causal=True))
    assert np.isfinite([result[1:32], of_query[1:32]]).all() and np.isfinite([of_key[16:], of_value[16:]]).all()


def test_one_plan_serves_every_length(torch, rng):
    length = cb.Dim("length", min=1, max=40)
    axes = {"grad": {2: length}, "x": {1: length}}
    step = cb.jit(lambda grad, x: with_gradients(grad, x, x * 2, -x, is_causal=True), dynamic_shapes=axes)
    with posing(H100), in_small_blocks():
        plans = set()
        for count in (21, 1, 40):
            x, grad = torch.randn((2, 2, 2, count, 4), dtype=torch.float64, generator=torch.manual_seed(count))
            operands = [each.requires_grad_() for each in (x.clone(), x * 2, -x)]
            result = by_definition(torch, *operands, is_causal=True)
            expected = [result.detach(), *torch.autograd.grad(result, operands, grad)]
            for found, exact in zip(step(grad.numpy(), x.numpy().transpose(0, 2, 1, 3)), expected, strict=True):
                np.testing.assert_allclose(found.numpy(), exact, atol=5e-5)
            plans.add(id(step.plan))
    assert len(plans) == 1


@pytest.mark.slow
def test_a_bundle_has_the_tile_kernel(cpu, torch, rng, tmp_path):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x, axes = rng.standard_normal((1, 2, 40, 5), np.float32), {"x": {2: cb.Dim("length", min=1, max=40)}}
    cb.deploy.export(attend, (x,), path := tmp_path / "attention.cube", dynamic_shapes=axes)
    bundle = cb.deploy.load(path, "vulkan")
    for part in (x, x[:, :, :3]):
        expected = by_definition(torch, *[torch.tensor(part, dtype=torch.float64)] * 3, is_causal=True)
        with cb.device("vulkan"), cb.profile() as profile:
            np.testing.assert_allclose(bundle(part), expected, atol=2e-5)
        assert any("block_attention" in each.kernel for each in profile.dispatches)


def test_a_checkpoint_draws_the_same_dropout_again(rng):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def gradient(function):
        cb.seed(5)
        return cb.grad(lambda x: (function(x) ** 2).sum())(cb.tensor(x)).numpy()

    x = rng.standard_normal((1, 1, 17, 4))
    with cb.device("cpu"):
        expected = gradient(attend)
    with posing(H100), in_small_blocks():
        np.testing.assert_allclose(gradient(cb.checkpoint(attend)), expected, atol=5e-5)


def test_results_that_lie_tokens_first_can_be_asked_for_together(torch, rng):
    """Each is copied into row-major order, and the first copy must wait for the kernel that gives both."""
    operands = drawn(rng)
    theirs = [torch.tensor(x, requires_grad=True) for x in operands]
    expected = by_definition(torch, *theirs)
    wanted = [expected.detach(), *torch.autograd.grad((expected**2).sum(), theirs)]
    with posing(H100):
        ours = [cb.tensor(x.transpose(0, 2, 1, 3), requires_grad=True).transpose(0, 2, 1, 3) for x in operands]
        result = F.scaled_dot_product_attention(*ours)
        cb.realize(result)
        grads = (result**2).sum().backward()
        found = [result, *(grads[x] for x in ours)]
        cb.realize(*found)
        for each, exact in zip(found, wanted, strict=True):
            np.testing.assert_allclose(each.numpy(), exact, atol=2e-5)


def test_a_gradient_has_a_gradient(vulkan, torch, rng):
    query, key, value = drawn(rng, 17, 7, 4, 4)

    def inner(q):
        return (F.scaled_dot_product_attention(q, cb.tensor(key), cb.tensor(value), dropout_p=0.3) ** 2).sum()

    cb.seed(5)
    kept, q = torch.tensor(F.dropout(cb.ones((2, 2, 17, 7)), 0.3).numpy()), torch.tensor(query, requires_grad=True)
    result = by_definition(torch, q, torch.tensor(key), torch.tensor(value), kept=kept)
    (first,) = torch.autograd.grad((result**2).sum(), q, create_graph=True)
    cb.seed(5)
    found = cb.grad(lambda q: (cb.grad(inner)(q) ** 2).sum())(cb.tensor(query))
    np.testing.assert_allclose(found.numpy(), torch.autograd.grad((first**2).sum(), q)[0], atol=2e-4)
