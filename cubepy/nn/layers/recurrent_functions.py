"""The recurrent layers as functions, with the names and arguments of `torch.lstm` and its kin.

`params` holds the weights in the order of the layer's `parameters()`. A state of None is zeros.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from cubepy.tensors import Tensor

Pair = tuple[Tensor, Tensor]


def _step(kind: Any, name: str, input: Tensor, hx: Any, *weights: Tensor | None, **options: Any) -> Any:
    w_ih, w_hh, b_ih, b_hh = weights
    if (b_ih is None) != (b_hh is None):
        raise ArgumentError(f"{name} takes both biases or neither")
    return kind._around(name, (w_ih, w_hh) if b_ih is None else weights, bias=b_ih is not None, **options)(input, hx)


def _sequence(kind: Any, name: str, input: Tensor, hx: Any, params: Iterable[Tensor], *given: Any, **more: Any) -> Any:
    names = ("bias", "num_layers", "dropout", "train", "bidirectional", "batch_first")
    options = dict(zip(names, given, strict=True))
    is_training = options.pop("train")
    return kind._around(name, list(params), **options, **more).train(is_training)(input, hx)


def rnn_tanh_cell(
    input: Tensor, hx: Tensor | None, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    """One step of an `RNN`."""
    state: Tensor = _step(RNNCell, "rnn_tanh_cell", input, hx, w_ih, w_hh, b_ih, b_hh)
    return state


def rnn_tanh(
    input: Tensor,
    hx: Tensor | None,
    params: Iterable[Tensor],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> Pair:
    """The outputs of an `RNN`, and its last state."""
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    output, hidden = _sequence(RNN, "rnn_tanh", input, hx, params, *options)
    return output, hidden


def rnn_relu_cell(
    input: Tensor, hx: Tensor | None, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    """One step of an `RNN` with "relu"."""
    state: Tensor = _step(RNNCell, "rnn_relu_cell", input, hx, w_ih, w_hh, b_ih, b_hh, nonlinearity="relu")
    return state


def rnn_relu(
    input: Tensor,
    hx: Tensor | None,
    params: Iterable[Tensor],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> Pair:
    """The outputs of an `RNN` with "relu", and its last state."""
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    output, hidden = _sequence(RNN, "rnn_relu", input, hx, params, *options, nonlinearity="relu")
    return output, hidden


def gru_cell(
    input: Tensor, hx: Tensor | None, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    """One step of a `GRU`."""
    state: Tensor = _step(GRUCell, "gru_cell", input, hx, w_ih, w_hh, b_ih, b_hh)
    return state


def gru(
    input: Tensor,
    hx: Tensor | None,
    params: Iterable[Tensor],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> Pair:
    """The outputs of a `GRU`, and its last state."""
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    output, hidden = _sequence(GRU, "gru", input, hx, params, *options)
    return output, hidden


def lstm_cell(
    input: Tensor, hx: Pair | None, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Pair:
    """One step of an `LSTM`."""
    state: Pair = _step(LSTMCell, "lstm_cell", input, hx, w_ih, w_hh, b_ih, b_hh)
    return state


def lstm(
    input: Tensor,
    hx: Pair | None,
    params: Iterable[Tensor],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of an `LSTM`, and its last hidden and cell states."""
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    output, (hidden, cell) = _sequence(LSTM, "lstm", input, hx, params, *options)
    return output, hidden, cell
