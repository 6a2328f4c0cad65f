"""What a training step of GPT-2 124M dispatches, moves and holds, counted in its plan for an H100."""

import collections

import pytest

import cubepy as cb
from benchmarks import gpt2
from cubepy.nn.layers import multihead
from tests.kernels.forcing import patched
from tests.nn import dry_runs

pytestmark = pytest.mark.slow

SIZES, GIB = gpt2.Sizes(), 1 << 30
WEIGHTS, ARRAYS = 124_439_808, 148
TOKENS = SIZES.batch * SIZES.tokens
HIDDEN, LOGITS = 2 * TOKENS * SIZES.width, 2 * TOKENS * SIZES.vocabulary  # bytes in f16


@pytest.fixture(scope="module")
def step():
    """Attention has tests of its own. In its place is what saves as much: the query, the key and the value."""
    with dry_runs.planning(), patched(multihead, "attention", lambda q, k, v, *_, **__: (cb.fma(q, k, v), None)):
        tokens = cb.zeros((SIZES.batch, SIZES.tokens), cb.i32)
        return dry_runs.costs(gpt2.training_step(gpt2.GPT2(SIZES)), tokens, tokens + 1)


def sizes_of(step, kernel, op):
    return [size for name, size in step.kernels if name.startswith(kernel) and op in name.split()]


def test_the_totals(step):
    assert step.state + step.results + step.temporaries < 7.5 * GIB
    assert step.moved < 32 * GIB
    assert len(step.kernels) < 1100


def test_the_logits_and_their_gradient_are_the_only_arrays_of_their_size(step):
    passes = collections.Counter()
    for name, size in step.kernels:
        passes["matmul" if "matmul" in name else "loss"] += size // LOGITS * ("gate" not in name)
    assert passes == {"matmul": 3, "loss": 4}


def test_a_norm_and_its_gradients_move_only_halves(step):
    norms = 2 * SIZES.layers + 1
    rows = [size // HIDDEN for size in sizes_of(step, "fused_rows", "subtract") if size > HIDDEN]
    assert len(rows) == 2 * norms  # forward and backward, each with the residual's sum
    assert max(rows) == 4
    assert sum(size // HIDDEN for size in sizes_of(step, "reduce_columns", "subtract")) == 2 * norms


def test_gelu_saves_only_its_input(step):
    assert [size // HIDDEN for size in sizes_of(step, "", "tanh")] == [1 + 4 + 4] * 2 * SIZES.layers


def test_adamw_is_one_pass_over_each_weight(step):
    updates = sizes_of(step, "elementwise:", "sqrt")
    assert len(updates) == ARRAYS
    # Three arrays in and out, and a gradient in f16. The tied table has two gradients.
    assert sum(updates) < 1.01 * (26 * WEIGHTS + 4 * SIZES.vocabulary * SIZES.width)
    assert len(sizes_of(step, "", "gate")) <= ARRAYS + 3


def test_the_gradients_of_the_query_key_and_value_are_joined(step):
    assert not sizes_of(step, "place", "assignment")
    assert len(sizes_of(step, "copy_part", "concat")) == 3 * SIZES.layers
