"""Causal attention with grouped heads, and attention's backward pass, beside PyTorch's fused form."""

import math

import numpy as np
import pytest

import cubepy as cb
from benchmarks.results import OURS, Row, Target
from cubepy.nn import functional

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)

PEER = "PyTorch fused"


def drawn(dtype, tokens, features, *heads):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, count, tokens, features), np.float32).astype(dtype) for count in heads]


def first_head(arrays, is_causal):
    """Its result in float64 and, given the result's gradient as a fourth array, those of the other three."""
    query, key, value, *grads = (array[0, 0].astype(np.float64) for array in arrays)
    scale = 1 / math.sqrt(query.shape[1])
    weights = np.exp(query @ key.T * scale) * (np.tri(len(query)) if is_causal else 1)
    weights /= weights.sum(1, keepdims=True)
    found = [weights @ value]
    for grad in grads:
        of_scores = weights * (grad @ value.T - (grad * found[0]).sum(1, keepdims=True)) * scale
        found += [of_scores @ key, of_scores.T @ query, weights.T @ grad]
    return found


def require_first_head(results, arrays, is_causal):
    for found, exact in zip(results, first_head(arrays, is_causal), strict=True):
        assert np.abs(found.numpy()[0, 0] - exact).max() < 5e-3 * np.abs(exact).max()


@pytest.mark.parametrize("features", [64, 128, 256])
def test_causal_grouped(compare, torch, small, features):
    heads, shared, tokens, features = (2, 1, 72, 8) if small else (32, 8, 4096, features)
    arrays, options = (
        drawn(np.float16, tokens, features, heads, shared, shared),
        {"is_causal": True, "enable_gqa": True},
    )
    attend, operands = cb.jit(functional.scaled_dot_product_attention), list(map(cb.tensor, arrays))
    require_first_head([attend(*operands, **options)], arrays, True)
    peer = (PEER, None, None)
    if torch is not None:
        theirs, fused = [torch.from_numpy(x).cuda() for x in arrays], torch.nn.functional.scaled_dot_product_attention
        peer = (PEER, lambda: fused(*theirs, **options), torch.cuda.synchronize)
    name, target = f"causal attention, {heads} heads over {shared}, {tokens:,} x {features}", 0.42
    compare(
        name,
        lambda: attend(*operands, **options),
        peer,
        repeats=5,
        unit="ms",
        target=target if features <= 128 else None,
    )


# The targets are for the first.
CASES = {
    "f16": (np.float16, 64, {}),
    "f16, causal": (np.float16, 64, {"is_causal": True}),
    "f16, dropout": (np.float16, 64, {"dropout_p": 0.1}),
    "f16, 128 features": (np.float16, 128, {}),
    "f32": (np.float32, 64, {}),
    "f32, causal": (np.float32, 64, {"is_causal": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(compare, report, torch, small, case):
    """Memory is what a call adds to its operands at the peak: its results and its temporaries."""
    (heads, tokens), (dtype, features, options) = (1, 72) if small else (16, 4096), CASES[case]
    features = 8 if small else features  # a software driver takes minutes to compile more
    arrays, has_targets = drawn(dtype, tokens, features, *[heads] * 4), case == "f16"

    @cb.jit
    def step(operands, grad):
        def loss(operands):
            result = functional.scaled_dot_product_attention(*operands, **options)
            return (result * grad).sum(), result

        (_, result), grads = cb.value_and_grad(loss, has_aux=True)(operands)
        return result, *grads

    *operands, grad = map(cb.tensor, arrays)
    results = step(operands, grad)
    if "dropout_p" not in options:
        require_first_head(results, arrays, "is_causal" in options)
    peer, memory = (PEER, None, None), {OURS: step.plan.memory}
    if torch is not None:
        *inputs, their_grad = (torch.from_numpy(x).cuda().requires_grad_(k < 3) for k, x in enumerate(arrays))

        def their_step():
            result = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
            return result, *torch.autograd.grad(result, inputs, their_grad)

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        their_step()
        peer, memory[PEER] = (PEER, their_step, torch.cuda.synchronize), torch.cuda.max_memory_allocated() - before
    name = f"attention forward and backward, {heads} x {tokens:,} x {features}, {case}"
    compare(name, lambda: step(operands, grad), peer, repeats=5, unit="ms", target=0.35 if has_targets else None)
    report(Row(f"{name}, memory", memory, [Target((PEER,), 1 / 1.5 if has_targets else None)], "MiB"))
