"""The key-value cache: what a step costs, and that it equals attention over the tokens so far."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.functional import scaled_dot_product_attention, softmax
from tests.kernels.forcing import for_hardware
from tests.kernels.test_attention_kernels import by_definition
from tests.nn.twins import twins
from tests.tensors.schedule.traffic import traffic

WRAPS = pytest.mark.parametrize("wrap", [cb.jit, lambda step: step], ids=["replayed", "eager"])
# Whole layers and gradients compile many kernels, and the cache's own are tested without them.
MOSTLY_CPU = pytest.mark.parametrize("either", ["cpu", for_hardware("vulkan")], indirect=True)


@pytest.fixture(params=["cpu", "vulkan"])
def either(request):
    return request.getfixturevalue(request.param)


def grouped(query, keys, values, mask):
    return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


def repeated(query, keys, values, mask):
    return scaled_dot_product_attention(query, cb.repeat(keys, 2, axis=1), cb.repeat(values, 2, axis=1), mask)


def padded(query, keys, values, mask):
    return grouped(query, keys, values, mask[None, None] & (cb.arange(mask.shape[-1]) >= 0))


def by_hand(query, keys, values, mask):
    scores = query @ cb.repeat(keys, 2, axis=1).mT / 8**0.5
    return softmax(cb.where(mask, scores, -cb.inf), -1) @ cb.repeat(values, 2, axis=1)


def added(query, keys, values, mask):
    return grouped(query, keys, values, cb.where(mask, 0.0, -1e9))


def tokens(rng, count, batch=2):
    return [rng.standard_normal((batch, heads, count, 8)).astype(np.float32) for heads in (4, 2, 2)]


def whole(query, key, value):
    return by_definition(query.astype(float), key.repeat(2, 1), value.repeat(2, 1), is_causal=True)


def stepper(cache, attend):
    return lambda query, key, value: attend(query, *cache.append(key, value))


def in_pieces(step, given, cuts):
    pieces = zip(*(np.split(x, cuts, 2) for x in given), strict=True)
    return np.concatenate([step(*map(cb.tensor, piece)).numpy() for piece in pieces], 2)


@WRAPS
@pytest.mark.parametrize("attend", [grouped, repeated, padded])
def test_a_step_costs_the_same_at_any_capacity(either, rng, attend, wrap):
    given, costs = tokens(rng, 8), []
    for capacity in (640, 8192):
        cache = nn.KeyValueCache(2, 2, capacity, 8)
        step = wrap(stepper(cache, attend))
        in_pieces(step, given, [6, 7])
        with traffic() as counted:
            cache.reset()
            found = in_pieces(step, given, [6, 7])
        np.testing.assert_allclose(found, whole(*given), atol=2e-5)
        costs.append(counted)
    if attend is not padded:  # whose own mask is as long as the capacity
        assert costs[0] == costs[1]
    assert costs[1].bytes < 4 * cache.keys.size / 8


@WRAPS
@pytest.mark.parametrize("attend", [grouped, by_hand, added])
def test_nothing_of_an_earlier_sequence_is_left(either, rng, attend, wrap):
    cache, given = nn.KeyValueCache(2, 2, 9, 8), tokens(rng, 8)
    cache.append(cb.full((2, 2, 9, 8), cb.nan), cb.full((2, 2, 9, 8), cb.inf))
    cache.reset()
    found = in_pieces(wrap(stepper(cache, attend)), given, [6, 7])
    np.testing.assert_allclose(found, whole(*given), atol=2e-5)


@pytest.mark.parametrize("reset", [cb.jit, lambda step: step], ids=["replayed reset", "eager reset"])
@WRAPS
def test_a_reset_leaves_a_fault_behind(either, rng, wrap, reset):
    cache, given = nn.KeyValueCache(2, 2, 9, 8), tokens(rng, 8)
    query, key, value = map(cb.tensor, given)
    step = wrap(lambda at: grouped(query[:, :, at], *cache.append(key[:, :, at], value[:, :, at])))
    with pytest.raises(cb.BoundsError, match="index 8"):
        step(cb.tensor([8])).numpy()
    reset(cache.reset)()
    np.testing.assert_allclose(step(cb.tensor([0])).numpy(), whole(*given)[:, :, :1], atol=2e-5)


def test_what_append_gave_keeps_its_value(either, rng):
    cache, (_, key, value) = nn.KeyValueCache(2, 2, 3, 8), tokens(rng, 2)
    keys, _, mask = cache.append(cb.tensor(key), cb.tensor(value))
    cache.reset()
    cache.append(cb.ones((2, 2, 3, 8)), cb.ones((2, 2, 3, 8)))
    assert cache.keys.min().item() == 1
    np.testing.assert_array_equal(keys.numpy(), np.pad(key, [(0, 0), (0, 0), (0, 1), (0, 0)]))
    assert mask.tolist() == [[True, False, False], [True, True, False]]


def test_the_keys_of_one_step_with_the_mask_of_another(either, rng):
    cache, (query, key, value) = nn.KeyValueCache(2, 2, 4, 8), tokens(rng, 2)
    keys, values, _ = cache.append(cb.tensor(key[:, :, :1]), cb.tensor(value[:, :, :1]))
    *_, mask = cache.append(cb.tensor(key[:, :, 1:]), cb.tensor(value[:, :, 1:]))
    key[:, :, 1] = value[:, :, 1] = 0
    expected = by_definition(query, key.repeat(2, 1), value.repeat(2, 1))
    np.testing.assert_allclose(grouped(cb.tensor(query), keys, values, mask).numpy(), expected, atol=2e-5)


@pytest.mark.parametrize("attend", [grouped, repeated, by_hand])
@MOSTLY_CPU
def test_gradients_reach_the_new_tokens(either, torch, rng, attend):
    cache, given = nn.KeyValueCache(2, 2, 9, 8), tokens(rng, 6)
    cache.append(*(cb.tensor(np.concatenate([x[:, :, :4], np.nan * x[:, :, :5]], 2)) for x in given[1:]))
    cache.truncate(4)
    ours = [cb.tensor(x[:, :, 4:], requires_grad=True) for x in given]
    grads = (stepper(cache, attend)(*ours) ** 2).sum().backward()
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given]
    result = torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True, enable_gqa=True)
    (result[:, :, 4:] ** 2).sum().backward()
    for x, twin in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(grads[x].numpy(), twin.grad[:, :, 4:], atol=2e-5)


def test_one_plan_takes_any_count_of_tokens(either, rng):
    cache, given, count = nn.KeyValueCache(2, 2, 32, 8), tokens(rng, 24), cb.Dim("count", max=16)
    shapes = {name: {2: count} for name in ("query", "key", "value")}
    step, plans = cb.jit(stepper(cache, grouped), dynamic_shapes=shapes), set()
    found = in_pieces(lambda *piece: (step(*piece), plans.add(step.plan))[0], given, [5, 6, 22])
    np.testing.assert_allclose(found, whole(*given), atol=2e-5)
    assert len(plans) == 1
    assert len(step.plan.overwritten) == 2
    assert not any("filled" in name for name in step.plan.kernels)


@WRAPS
@MOSTLY_CPU
def test_each_row_has_its_own_position(either, torch, rng, wrap):
    ours, theirs = twins(torch, lambda nn: nn.TransformerEncoderLayer(8, 2, 7, dropout=0.0, batch_first=True))
    x, cache = rng.standard_normal((3, 7, 8)), ours.make_cache(2, 8, ragged=True)
    expected = theirs(torch.tensor(x), torch.tensor(~np.tri(7, dtype=bool))).detach().numpy()
    step = wrap(cb.no_grad()(lambda new: ours(new, cache=cache)))

    def decode(rows, places):
        assert cache.next_positions(1).tolist() == [[place] for place in places]
        found = step(cb.tensor(x[rows, places][:, None])).numpy()[:, 0]
        np.testing.assert_allclose(found, expected[rows, places], atol=1e-5)

    step(cb.tensor(np.where((np.arange(5) < [[5], [2]])[..., None], x[:2, :5], 0)))
    cache.truncate(cb.tensor([5, 2]))
    decode([0, 1], [5, 2])
    cache.reset([1])
    decode([0, 2], [6, 0])
    step(cb.tensor(x[:2, :1]))
    with pytest.raises(cb.BoundsError, match="full: position 8"):
        step(cb.tensor(x[:2, :1])).numpy()
    assert cache.position.tolist() == [8, 3]


@pytest.mark.parametrize("rows", [(0, 2), range(0, 3, 2), {0, 2}, (), (1,)])
def test_reset_takes_any_collection_of_rows(cpu, rows):
    cache = nn.KeyValueCache(3, 1, 4, 4, ragged=True)
    cache.append(cb.ones((3, 1, 2, 4)), cb.ones((3, 1, 2, 4)))
    cache.reset(rows)
    assert cache.position.tolist() == [0 if row in rows else 2 for row in range(3)]


def decoders(torch):
    def make(nn):
        return nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 7, dropout=0.0, batch_first=True), 2)

    ours, theirs = twins(torch, make)
    future = torch.tensor(~np.tri(3, dtype=bool))
    return ours, lambda x, memory: theirs(torch.tensor(x), torch.tensor(memory), future).detach().numpy()


@WRAPS
@MOSTLY_CPU
def test_a_decoder_projects_its_memory_once(either, torch, rng, wrap):
    (ours, theirs), x = decoders(torch), rng.standard_normal((2, 3, 8))
    cache = ours.make_cache(2, 3)
    step = wrap(cb.no_grad()(lambda new, memory: ours(new, memory, cache=cache)))
    memory = cb.zeros((2, 500, 8))
    for _ in range(2):
        memory[...] = data = rng.standard_normal(memory.shape)
        for each in cache:
            each.reset()
        found, matmuls = [], []
        for k in range(3):
            with cb.profile() as profile:
                found.append(step(cb.tensor(x[:, k : k + 1]), memory).numpy())
            matmuls.append(sum("matmul" in each.ops for each in profile.dispatches))
        np.testing.assert_allclose(np.concatenate(found, 1), theirs(x, data), atol=1e-5)
        assert matmuls[0] - 4 == matmuls[1] == matmuls[2]
    with cb.no_grad():
        ours.layers[0].multihead_attn.in_proj_weight[8:] *= 2
        for each in cache:
            each.reset()
        np.testing.assert_allclose(
            step(cb.tensor(x[:, :1]), memory).numpy(), ours(cb.tensor(x[:, :1]), memory), atol=1e-5
        )


@WRAPS
@MOSTLY_CPU
def test_a_cache_remembers_a_memory_of_any_length(either, torch, rng, wrap):
    (ours, theirs), x = decoders(torch), rng.standard_normal((2, 3, 8))
    cache = ours.make_cache(2, 3, memory_capacity=9)
    encode = wrap(cb.no_grad()(lambda memory: ours.remember(memory, cache)))
    step = wrap(cb.no_grad()(lambda new: ours(new, None, cache=cache)))
    for length in (9, 4):
        encode(cb.tensor(memory := rng.standard_normal((2, length, 8))))
        for each in cache:
            each.reset()
        found = [step(cb.tensor(new)).numpy() for new in np.split(x, [2], 1)]
        np.testing.assert_allclose(np.concatenate(found, 1), theirs(x, memory), atol=1e-5)


LAYER = lambda: nn.TransformerDecoderLayer(8, 2, 7, batch_first=True)  # noqa: E731


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.KeyValueCache(2, 2, 3, 4).reset([0]), "make it with ragged=True"),
        (lambda: nn.KeyValueCache(2, 2, 3, 4).truncate([1, 2]), "make it with ragged=True"),
        (lambda: nn.KeyValueCache(2, 2, 3, 4, ragged=True).truncate([1]), r"one for each row, not shape \(1,\)"),
        (lambda: nn.KeyValueCache(2, 2, 3, 4).truncate(-1), "cannot be negative"),
        (lambda: nn.KeyValueCache(2, 2, 3, 4).truncate(1.5), "must be integers"),
        (lambda: nn.KeyValueCache(2, 2, 3, 4, ragged=True).reset([2]), "index 2 is out of range"),
        (lambda: LAYER()(cb.ones((1, 1, 8)), None, cache=LAYER().make_cache(1, 2)), "call remember"),
        (
            lambda: LAYER()(cb.ones((1, 1, 8)), None, cache=LAYER().make_cache(1, 2, memory_capacity=2)).numpy(),
            "no memory",
        ),
        (lambda: LAYER().remember(cb.ones((1, 3, 8)), LAYER().make_cache(1, 2)), "memory_capacity"),
        (lambda: LAYER().remember(cb.ones((1, 3, 8)), LAYER().make_cache(1, 2, memory_capacity=2)), "do not fit"),
    ],
)
def test_mistakes(cpu, mistake, message):
    with pytest.raises(cb.CubeError, match=message):
        mistake()
