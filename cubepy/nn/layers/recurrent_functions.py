"""The recurrent layers as functions, with the names and arguments of `torch.lstm` and its kin.

`params` holds the weights in the order of the layer's `parameters()`. A state of None is zeros.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from cubepy.nn.layers.variants import variant
from cubepy.tensors import Tensor

# By name: the cell, the layer, and their options.
_KINDS: dict[str, tuple[Any, Any, dict[str, str]]] = {
    "rnn_tanh": (RNNCell, RNN, {}),
    "rnn_relu": (RNNCell, RNN, {"nonlinearity": "relu"}),
    "gru": (GRUCell, GRU, {}),
    "lstm": (LSTMCell, LSTM, {}),
}


def _cell(
    kind: str,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    cell, _, options = _KINDS[kind]
    if (b_ih is None) != (b_hh is None):
        raise ArgumentError(f"{kind}_cell takes both biases or neither")
    weights = [w_ih, w_hh] if b_ih is None else [w_ih, w_hh, b_ih, b_hh]
    return cell._with_weights(f"{kind}_cell", weights, bias=b_ih is not None, **options)(input, hx)


def _layers(
    kind: str,
    input: Tensor,
    hx: Any,
    params: Iterable[Tensor],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    _, layer, options = _KINDS[kind]
    sizes = {"num_layers": num_layers, "bidirectional": bidirectional, "bias": has_biases}
    module = layer._with_weights(kind, list(params), dropout=dropout, batch_first=batch_first, **sizes, **options)
    output, state = module.train(train)(input, hx)
    return (output, *state) if layer is LSTM else (output, state)


rnn_tanh_cell = variant(_cell, "rnn_tanh", "rnn_tanh_cell", "One step of an `RNN`.")
rnn_relu_cell = variant(_cell, "rnn_relu", "rnn_relu_cell", 'One step of an `RNN` with "relu".')
gru_cell = variant(_cell, "gru", "gru_cell", "One step of a `GRU`.")
lstm_cell = variant(_cell, "lstm", "lstm_cell", "One step of an `LSTM`.")

rnn_tanh = variant(_layers, "rnn_tanh", "rnn_tanh", "The outputs of an `RNN`, and its last state.")
rnn_relu = variant(_layers, "rnn_relu", "rnn_relu", 'The outputs of an `RNN` with "relu", and its last state.')
gru = variant(_layers, "gru", "gru", "The outputs of a `GRU`, and its last state.")
lstm = variant(_layers, "lstm", "lstm", "The outputs of an `LSTM`, and its last hidden and cell states.")
