"""Embeddings of tokens and of positions."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional
from tests.nn.twins import require_same, require_same_steps, twins

TOKENS = np.array([[0, 6, 5, 5], [2, 0, 2, 2]])


@pytest.mark.parametrize("padding", [None, 0, -2])
@pytest.mark.parametrize("tokens", [TOKENS, np.array(5), TOKENS[:0]], ids=["batch", "one", "none"])
def test_embedding(cpu, torch, padding, tokens):
    require_same(torch, *twins(torch, lambda nn: nn.Embedding(7, 3, padding)), tokens)


def test_embedding_trains(library_device, torch):
    require_same_steps(torch, *twins(torch, lambda nn: nn.Embedding(7, 3, padding_idx=5)), TOKENS)


@pytest.mark.parametrize("index", [7, -1])
def test_an_index_out_of_range_is_named(library_device, index):
    with pytest.raises(cb.BoundsError, match=f"embedding index {index} is out of range for length 7"):
        nn.Embedding(7, 3)(cb.tensor([1, index])).numpy()


def test_first_weights(cpu):
    cb.seed(0)
    table = nn.Embedding(100, 50, padding_idx=-1).weight.numpy()
    assert not table[-1].any()
    assert table[:-1].std() == pytest.approx(1, abs=0.05)
    given = nn.Embedding.from_pretrained(table)
    assert not given.weight.requires_grad
    np.testing.assert_array_equal(given(cb.tensor(TOKENS)).numpy(), table[TOKENS])


@pytest.mark.parametrize("options", [{}, {"p": 1.5, "dim": -1}, {"dim": (0, 2), "eps": 9.0}], ids=str)
def test_normalize(cpu, torch, rng, options):
    values = rng.standard_normal((2, 3, 4)) * [1, 1, 0, 1]
    require_same(torch, functional.normalize, torch.nn.functional.normalize, values, **options)


def test_cosine_similarity(cpu, torch, rng):
    layers = twins(torch, lambda nn: nn.CosineSimilarity(-1))
    require_same(torch, *layers, rng.standard_normal((3, 1, 5)), rng.standard_normal((4, 5)))
    halves = cb.tensor([[300, 400], [0, 0]], cb.f16)
    assert functional.cosine_similarity(halves, halves).tolist() == [1, 0]


@pytest.mark.parametrize("dim", [6, 5])
def test_sinusoidal_embedding(library_device, dim):
    positions, feature = np.array([[0, 1, 2], [7, 30, 100]]), np.arange(dim)
    angles = positions[..., None] / 100 ** (feature // 2 * 2 / dim)
    found = nn.SinusoidalEmbedding(dim, base=100)(cb.tensor(positions)).numpy()
    np.testing.assert_allclose(found, np.where(feature % 2, np.cos(angles), np.sin(angles)), atol=1e-5)


def require_complex_rotation(torch, rng, dim, interleaved, positions):
    def rotated(x, positions=None):
        places = torch.arange(4) if positions is None else positions.reshape(-1, 1, 4)
        turns = torch.exp(1j * places[..., None] * 500 ** (-torch.arange(0, dim, 2).double() / dim))
        pairs = x[..., :dim].unflatten(-1, (-1, 2)) if interleaved else x[..., :dim].unflatten(-1, (2, -1)).mT
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., dim:]], -1)

    layer = nn.RotaryEmbedding(dim, 500, interleaved)
    require_same(torch, layer, rotated, rng.standard_normal((2, 3, 4, 6)), positions=positions)


@pytest.mark.parametrize("positions", [None, TOKENS[0], TOKENS], ids=["default", "shared", "each"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [6, 4])
def test_rotary_embedding(cpu, torch, rng, dim, interleaved, positions):
    require_complex_rotation(torch, rng, dim, interleaved, positions)


def test_rotary_embedding_on_each_device(library_device, torch, rng):
    require_complex_rotation(torch, rng, 4, True, TOKENS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Embedding(7, 3)(cb.zeros(2)), "must be integers"),
        (lambda: nn.Embedding(7, 3, padding_idx=7), "padding_idx 7 is out of range"),
        (lambda: nn.Embedding(7, 3, max_norm=1.0, sparse=True), "does not support max_norm or sparse"),
        (lambda: nn.Embedding.from_pretrained(np.zeros(3)), "num_embeddings, embedding_dim"),
        (lambda: nn.RotaryEmbedding(5), "5 is odd"),
        (lambda: nn.RotaryEmbedding(8)(cb.zeros((2, 4))), "cannot turn 8 features"),
        (lambda: functional.rotary_embedding(cb.zeros((2, 4)), cb.arange(3)), "needs positions of shape"),
        (lambda: nn.SinusoidalEmbedding(4, base=0), "above 0"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call()
