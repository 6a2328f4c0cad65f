"""Attention and transformers agree with PyTorch's, and decoding with a cache agrees with a causal pass."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.functional import scaled_dot_product_attention as attend
from tests.nn.twins import require_same, require_same_steps, twins

RANDOM = np.random.default_rng(2)
PADDING = np.arange(5) >= np.array([[5], [3]])
HIDDEN = (RANDOM.random((3, 5)) < 0.4) & (np.arange(5) > 0)
ONE_ROW_UNSEEN = ~HIDDEN & np.array([[True], [False], [True]])


def future(length):
    return np.triu(np.ones((length, length), bool), 1)


def normals(rng, *shapes):
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("leading", "shared", "options"),
    [
        ((), (), {}),
        ((2, 4), (2, 4), {"is_causal": True}),
        ((2, 4), (2, 1), {"scale": 30.0, "attn_mask": np.eye(3, 5, dtype=bool)}),
        ((2, 4), (2, 2), {"enable_gqa": True, "scale": 0.2}),
        ((2,), (2,), {"attn_mask": ONE_ROW_UNSEEN}),
        ((2,), (2,), {"attn_mask": np.where(ONE_ROW_UNSEEN, RANDOM.random((2, 3, 5)), -np.inf)}),
    ],
)
def test_scaled_dot_product_attention(cpu, torch, rng, leading, shared, options):
    inputs = normals(rng, (*leading, 3, 6), (*shared, 5, 6), (*shared, 5, 7))
    require_same(torch, attend, torch.nn.functional.scaled_dot_product_attention, *inputs, **options)


def test_a_learnt_mask_with_an_unseen_row_on_each_device(library_device, torch, rng):
    *inputs, mask = normals(rng, (2, 9, 5), (2, 37, 5), (2, 37, 3), (9, 37))
    mask[4] = mask[:, 30:] = -np.inf
    require_same(torch, attend, torch.nn.functional.scaled_dot_product_attention, *inputs, mask)


def test_the_scores_of_halves_do_not_overflow(cpu):
    x = cb.tensor([[300.0, 300.0], [-300.0, 300.0]], cb.f16)
    result = attend(x, x, x)
    assert (result.dtype, result.tolist()) == (cb.f16, x.tolist())


def test_dropout_falls_on_the_weights_and_only_in_train_mode(cpu):
    cb.seed(0)
    x = cb.zeros((16, 4))
    assert np.unique(attend(x, x, cb.eye(16), dropout_p=0.5).numpy()).tolist() == [0, 1 / 8]
    layer = nn.MultiheadAttention(4, 1, dropout=0.5)
    assert np.unique(layer(x, x, x)[1].numpy()).tolist() == [0, 1 / 8]
    assert np.unique(layer.eval()(x, x, x)[1].numpy()).tolist() == [1 / 16]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"need_weights": False, "key_padding_mask": PADDING, "attn_mask": HIDDEN},
        {"average_attn_weights": False, "attn_mask": RANDOM.random((6, 3, 5)), "key_padding_mask": PADDING * -2.0},
    ],
    ids=["plain", "bools", "floats"],
)
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 4, "vdim": 7}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_multihead_attention(cpu, torch, rng, settings, options):
    inputs = normals(rng, (3, 2, 6), (5, 2, settings.get("kdim", 6)), (5, 2, settings.get("vdim", 6)))
    inputs = [x.swapaxes(0, 1) for x in inputs] if "batch_first" in settings else inputs
    require_same(torch, *twins(torch, lambda nn: nn.MultiheadAttention(6, 3, **settings)), *inputs, **options)


def test_multihead_attention_without_a_batch(cpu, torch, rng):
    layers = twins(torch, lambda nn: nn.MultiheadAttention(6, 3))
    require_same(torch, *layers, *normals(rng, (3, 6), (5, 6), (5, 6)), key_padding_mask=PADDING[1], attn_mask=HIDDEN)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "settings", [{}, {"norm_first": True, "activation": "gelu", "bias": False, "layer_norm_eps": 0.1}], ids=str
)
def test_transformer(cpu, torch, rng, settings):
    models = twins(torch, lambda nn: nn.Transformer(6, 2, 2, 2, 7, dropout=0.0, **settings))
    masks = {"src_mask": future(5), "tgt_mask": future(3), "memory_mask": HIDDEN, "tgt_is_causal": True}
    padding = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    inputs = normals(rng, (5, 2, 6), (3, 2, 6))
    require_same(torch, *models, *inputs, **masks, **padding, tgt_key_padding_mask=PADDING[:, 1:4])
    require_same_steps(torch, *models, *inputs)


def test_a_decoder_layer_on_each_device(library_device, torch, rng):
    layers = twins(torch, lambda nn: nn.TransformerDecoderLayer(6, 2, 7, dropout=0.0, batch_first=True))
    inputs = normals(rng, (2, 5, 6), (2, 5, 6))
    require_same(torch, *layers, *inputs, tgt_mask=future(5), memory_key_padding_mask=PADDING)


def test_the_square_subsequent_mask(cpu, torch):
    expected = torch.nn.Transformer.generate_square_subsequent_mask(4)
    np.testing.assert_array_equal(nn.Transformer.generate_square_subsequent_mask(4).numpy(), expected)


def test_decoding_plans_once_and_stops_at_the_capacity(library_device, torch, rng):
    ours, theirs = twins(torch, lambda nn: nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0))
    x, cache, traces = rng.standard_normal((7, 2, 6)), ours.make_cache(2, 7), []
    expected = theirs(torch.tensor(x), torch.tensor(future(7))).detach()

    @cb.jit
    def step(tokens):
        traces.append(len(tokens))
        return ours(tokens, cache=cache)

    for _ in range(2):
        found = [step(tokens).numpy() for tokens in np.split(x, [3, 4, 5, 6])]
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)
        held = cache.keys.numpy()
        with pytest.raises(cb.BoundsError, match="key-value cache is full: position 7 is out of range for length 7"):
            step(x[:1]).numpy()
        assert cache.position.item() == 7
        np.testing.assert_array_equal(cache.keys.numpy(), held)
        cache.reset()
    assert traces == [3, 1]


@pytest.mark.parametrize("wrap", [cb.jit, lambda step: step], ids=["replayed", "eager"])
def test_decoding_one_row_with_the_kernels_that_are_made_for_it(vulkan, torch, rng, wrap):
    ours, theirs = twins(torch, lambda nn: nn.TransformerEncoderLayer(128, 2, 8, dropout=0.0, norm_first=True))
    x, cache = rng.standard_normal((3, 1, 128)), ours.make_cache(1, 3)
    expected = theirs(torch.tensor(x), torch.tensor(future(3))).detach()
    step = wrap(lambda token: ours(token, cache=cache))
    for _ in range(2):
        with cb.no_grad():
            found = [step(cb.tensor(token)).numpy() for token in np.split(x, 3)]
            with pytest.raises(cb.BoundsError, match="key-value cache is full"):
                step(cb.tensor(x[:1])).numpy()
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)
        cache.reset()
        assert cache.position.item() == 0


def test_a_decoder_with_a_cache_and_left_padding(cpu, rng):
    cb.seed(0)
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(6, 2, 7), 2).eval()
    x, memory = map(cb.tensor, normals(rng, (5, 2, 6), (3, 2, 6)))
    padding, cache = cb.tensor(np.arange(8) < np.array([[0], [2]])), decoder.make_cache(2, 8)
    parts = [decoder(x[at], memory, tgt_key_padding_mask=padding, cache=cache) for at in np.s_[:1, 1:4, 4:]]
    whole = decoder(x, memory, tgt_key_padding_mask=padding[:, :5], tgt_is_causal=True)
    np.testing.assert_allclose(cb.concat(parts).numpy(), whole.numpy(), atol=1e-5)
    assert cache[1].next_positions(2).tolist() == [5, 6]


def self_attention(x, **options):
    return nn.MultiheadAttention(6, 2)(x, x, x, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: attend(x, x[..., :4], x), "equal features"),
        (lambda x: attend(x, x, x[:, :1]), "equal lengths"),
        (lambda x: attend(x, x[:3], x[:3]), "pass enable_gqa=True"),
        (lambda x: attend(x, x[:3], x[:3], enable_gqa=True), "heads to divide"),
        (lambda x: attend(x, x, x.astype(cb.f16)), "floats of one dtype"),
        (lambda x: attend(x, x, x, cb.zeros((2, 3))), "does not broadcast"),
        (lambda x: attend(x, x, x, cb.zeros((2, 2), int)), "must hold bools"),
        (lambda x: nn.MultiheadAttention(6, 4), "6 features cannot be divided among 4 heads"),
        (lambda x: nn.MultiheadAttention(6, 2)(x, x[:, :1], x[:, :1]), "batch_first=False"),
        (lambda x: self_attention(x[..., :5]), r"must have shape \(length, batch, 6\)"),
        (lambda x: self_attention(x, key_padding_mask=cb.zeros((4, 2))), r"must have shape \(2, 4\)"),
        (lambda x: self_attention(x, attn_mask=cb.zeros((2, 4, 4))), "for each head"),
        (lambda x: self_attention(x, cache=nn.KeyValueCache(2, 2, 3, 3)), "4 tokens do not fit"),
        (lambda x: self_attention(x, cache=nn.KeyValueCache(1, 2, 8, 3)), "batch_size=1"),
        (lambda x: self_attention(x, cache=nn.KeyValueCache(2, 2, 8, 3, dtype=cb.f16)), "holds f16"),
        (lambda x: nn.TransformerEncoderLayer(6, 2, 7, activation="swish"), "not 'swish'"),
        (lambda x: nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 7), 2)(x, cache=[]), "a cache each"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call(cb.zeros((4, 2, 6)))
