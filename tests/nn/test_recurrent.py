"""Recurrent layers and cells agree with PyTorch's."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional
from tests.nn.twins import require_same, twins

DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}
LAYERS = [(name, settings) for name in ("RNN", "GRU", "LSTM") for settings in ({}, DEEP, {"bias": False})]
LAYERS += [("RNN", {"nonlinearity": "relu"}), ("LSTM", {**DEEP, "proj_size": 2})]


def state(rng, name, leading, hidden=5):
    first = rng.standard_normal((*leading, hidden))
    return (first, rng.standard_normal((*leading, 5))) if "LSTM" in name else first


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batch", "alone"])
@pytest.mark.parametrize(("name", "settings"), LAYERS, ids=str)
def test_layers(cpu, torch, rng, name, settings, batch):
    layers, is_deep = twins(torch, lambda nn: getattr(nn, name)(3, 5, **settings)), "num_layers" in settings
    x = rng.standard_normal((*batch, 4, 3) if is_deep else (4, *batch, 3))
    require_same(torch, *layers, x, state(rng, name, (4 if is_deep else 1, *batch), settings.get("proj_size", 5)))


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batch", "alone"])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells(cpu, torch, rng, name, batch):
    cells, x = twins(torch, lambda nn: getattr(nn, name)(3, 5)), rng.standard_normal((*batch, 3))
    require_same(torch, *cells, x)
    require_same(torch, *cells, x, state(rng, name, batch))


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_on_each_device(library_device, torch, rng, name):
    require_same(torch, *twins(torch, lambda nn: getattr(nn, name)(3, 5)), rng.standard_normal((3, 2, 3)))


FUNCTIONS = {"rnn_tanh": "RNN", "rnn_relu": "RNN", "gru": "GRU", "lstm": "LSTM"}


@pytest.mark.parametrize("has_biases", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(cpu, torch, rng, name, has_biases):
    def weights(layer):
        return tuple(parameter.numpy().astype(float) for parameter in layer.parameters())

    kind, projection = FUNCTIONS[name], {"proj_size": 2} if name == "lstm" else {}
    params = weights(getattr(nn, kind)(3, 5, bias=has_biases, **DEEP, **projection))
    inputs = rng.standard_normal((2, 4, 3)), state(rng, kind, (4, 2), projection.get("proj_size", 5)), params
    options = has_biases, 2, 1.0, has_biases, True, True
    require_same(torch, getattr(functional, name), getattr(torch, name), *inputs, *options)
    inputs = rng.standard_normal((2, 3)), state(rng, kind, (2,)), *weights(getattr(nn, f"{kind}Cell")(3, 5, has_biases))
    require_same(torch, getattr(functional, f"{name}_cell"), getattr(torch, f"{name}_cell"), *inputs)


def test_a_long_sequence(cpu, torch, rng):
    require_same(torch, *twins(torch, lambda nn: nn.GRU(3, 5)), rng.standard_normal((300, 1, 3)))


def test_dropout_falls_between_layers_and_only_in_train_mode(cpu, torch, rng):
    ours, theirs = twins(torch, lambda nn: nn.GRU(3, 5, num_layers=2, dropout=1.0))
    for mode in (True, False):
        require_same(torch, ours.train(mode), theirs.train(mode), rng.standard_normal((4, 2, 3)))


def test_a_stream_keeps_its_state_under_jit(cpu, rng):
    layer, hidden, x = nn.GRU(3, 5), cb.zeros((1, 5)), rng.standard_normal((6, 3))

    @cb.jit
    def step(chunk):
        output, hidden[...] = layer(chunk, hidden)
        return output

    with cb.no_grad():
        found = np.concatenate([step(chunk).numpy() for chunk in np.split(x, 3)])
    np.testing.assert_allclose(found, layer(cb.tensor(x))[0].numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.GRU(4, 5)(x), r"shape \(length, batch, 4\) or \(length, 4\), not \(4, 2, 3\)"),
        (lambda x: nn.GRU(3, 5)(x[:0]), "at least one step"),
        (lambda x: nn.GRU(3, 5)(x.astype(int)), "through an Embedding"),
        (lambda x: nn.GRU(3, 5)(x, cb.zeros((2, 5))), r"hidden state must have shape \(1, 2, 5\)"),
        (lambda x: nn.LSTM(3, 5)(x, cb.zeros((1, 2, 5))), "a pair of tensors"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), "less than hidden_size"),
        (lambda x: nn.RNN(3, 5, nonlinearity="gelu"), "not 'gelu'"),
        (lambda x: functional.gru(x, None, nn.GRU(3, 5, 2).parameters()), "takes 4 weights, not 8"),
        (lambda x: functional.gru(x, None, nn.GRU(3, 5).parameters(), num_layers=2), "weight_ih_l1 .* is missing"),
        (lambda x: functional.gru(x, None, nn.LSTM(3, 6).parameters()), r"weight_hh_l0 must have shape \(24, 8\)"),
        (lambda x: nn.RNNCell(3, 5)(x), r"shape \(batch, 3\)"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call(cb.zeros((4, 2, 3)))
