"""RNN, GRU and LSTM, as `nn`'s steps with ONNX's order of gates, its activations and its layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.errors import OnnxError
from cubepy.importers.onnx.ops import activations as own
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import one_of, op
from cubepy.nn.layers import activation
from cubepy.nn.layers.linear import linear
from cubepy.nn.layers.recurrent_steps import Activation, State, blocks, gru_step, lstm_step, rnn_step, unrolled
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite, creation, joining

# Each with how many of alpha and beta it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "relu": (activation.relu, 0),
    "tanh": (activation.tanh, 0),
    "sigmoid": (activation.sigmoid, 0),
    "softsign": (activation.softsign, 0),
    "softplus": (activation.softplus, 0),
    "elu": (activation.elu, 1),
    "leakyrelu": (own.leaky_relu, 1),
    "thresholdedrelu": (own.thresholded_relu, 1),
    "hardsigmoid": (own.hard_sigmoid, 2),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, 2),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * activation.tanh(beta * x), 2),
}
LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    unused, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        function, count = ACTIVATIONS[one_of("activations", name.lower(), *ACTIVATIONS)]
        taken = {key: unused[key].pop(0) for key in ("alpha", "beta")[:count] if unused[key]}
        found.append(functools.partial(function, **taken))
    return list(found)


def _clipped(function: Activation, limit: float | None) -> Activation:
    return (lambda x: function(composite.clip(x, -limit, limit))) if limit else function


def layer(
    cell_step: Callable[..., State],
    usual: list[str],
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> State:
    """`usual` names the activations that one direction has by default. Only an LSTM has a third."""
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = _activations(activations or usual * 2, activation_alpha, activation_beta)
    if len(functions) < len(usual) * len(reversals) or len(weights) != len(reversals):
        raise OnnxError(f"its weights or activations do not fit the direction {direction!r}")
    x = x.swapaxes(0, 1) if layout else x
    blank = creation.zeros((len(reversals), x.shape[1], recurrences.shape[-1]), x.dtype)
    initial = (hidden, cell) if len(usual) == 3 else (hidden,)
    starts = [blank if given is None else given.swapaxes(0, 1) if layout else given for given in initial]
    is_live = None if lengths is None else iota(x.shape[0], 2) < lengths[:, None]

    def run(k: int) -> tuple[Tensor, State]:
        input_weight, hidden_weight = weights[k], recurrences[k]  # once, or each step would add a gradient of them
        input_bias, hidden_bias = (None, None) if biases is None else blocks(biases[k], 2)
        own = functions[k * len(usual) :][: len(usual)]
        own[:2] = [_clipped(function, clip) for function in own[:2]]
        options = {} if peepholes is None else {"peepholes": blocks(peepholes[k], 3)}

        def step(from_input: Tensor, state: State) -> State:
            return cell_step(from_input, state, hidden_weight, hidden_bias, *own, **options)

        state = tuple(start[k].astype(x.dtype) for start in starts)
        return unrolled(step, linear(x, input_weight, input_bias), state, reversals[k], is_live)

    sequences, ends = zip(*map(run, range(len(reversals))), strict=True)
    y = joining.stack(sequences, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(joining.stack(each, layout) for each in zip(*ends, strict=True))


@op("RNN")
def rnn(*inputs: Tensor, **attributes: Any) -> State:
    return layer(rnn_step, ["Tanh"], *inputs, **attributes)


@op("GRU")
def gru(*inputs: Tensor, linear_before_reset: int, **attributes: Any) -> State:
    step = functools.partial(gru_step, order=(1, 0), linear_before_reset=bool(linear_before_reset))
    return layer(step, ["Sigmoid", "Tanh"], *inputs, **attributes)


def lstm_cell(input_forget: int) -> Callable[..., State]:
    return functools.partial(lstm_step, order=(0, 2, 3, 1), is_coupled=bool(input_forget))


@op("LSTM")
def lstm(*inputs: Tensor, input_forget: int, **attributes: Any) -> State:
    return layer(lstm_cell(input_forget), LSTM_ACTIVATIONS, *inputs, **attributes)
