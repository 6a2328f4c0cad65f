"""RNN, GRU and LSTM, unrolled over time. The inputs of all steps go through one product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.mathematics import tanh, where
from cubepy.errors import OnnxError
from cubepy.importers.onnx.ops import activations as own
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import one_of, op
from cubepy.nn.layers import activation
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite, creation, joining
from cubepy.tensors.ops.axes import unstack

State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]

# Each with how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "relu": (activation.relu, 0),
    "tanh": (tanh, 0),
    "sigmoid": (activation.sigmoid, 0),
    "softsign": (activation.softsign, 0),
    "softplus": (activation.softplus, 0),
    "elu": (activation.elu, 1),
    "leakyrelu": (own.leaky_relu, 1),
    "thresholdedrelu": (own.thresholded_relu, 1),
    "hardsigmoid": (own.hard_sigmoid, 2),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, 2),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * tanh(beta * x), 2),
}


class Cell(NamedTuple):
    """One direction's."""

    number: int
    weight: Tensor  # for the hidden state, transposed
    bias: Tensor
    activations: Sequence[Activation]
    clipped: Activation


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    unused, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        function, count = _ACTIVATIONS[one_of("activations", name.lower(), *_ACTIVATIONS)]
        taken = {key: unused[key].pop(0) for key in ("alpha", "beta")[:count] if unused[key]}
        found.append(functools.partial(function, **taken))
    return list(found)


def _gates(x: Tensor, count: int) -> State:
    return unstack(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), -2)


def _unrolled(
    step: Callable[[Cell, Tensor, State], State],
    usual: list[str],
    inputs: Sequence[Any],
    first_states: Sequence[Tensor | None],
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> State:
    x, weights, recurrences, biases, lengths = inputs
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = _activations(activations or usual * 2, activation_alpha, activation_beta)
    if len(functions) < len(usual) * len(backwards) or len(weights) != len(backwards):
        raise OnnxError(f"its weights or activations do not fit the direction {direction!r}")
    x = x.swapaxes(0, 1) if layout else x
    blank = creation.zeros((len(backwards), x.shape[1], recurrences.shape[-1]), x.dtype)
    starts = [blank if given is None else given.swapaxes(0, 1) if layout else given for given in first_states]
    starts = [start.astype(x.dtype) for start in starts]
    biases = creation.zeros((len(backwards), 2 * weights.shape[1]), x.dtype) if biases is None else biases
    is_live = None if lengths is None else iota(len(x), 2) < lengths[:, None]
    sequences, ends = [], []
    for number, is_backward in enumerate(backwards):
        input_bias, bias = _gates(biases[number], 2)
        chosen = functions[number * len(usual) :][: len(usual)]
        cell = Cell(
            number, recurrences[number].T, bias, chosen, lambda v: composite.clip(v, -clip, clip) if clip else v
        )
        steps, state = unstack(x @ weights[number].T + input_bias), tuple(start[number] for start in starts)
        outputs = {}
        for time in reversed(range(len(x))) if is_backward else range(len(x)):
            new = step(cell, steps[time], state)
            outputs[time] = new[0] if is_live is None else where(is_live[time], new[0], 0)
            state = new if is_live is None else tuple(map(functools.partial(where, is_live[time]), new, state))
        sequences.append(joining.stack([outputs[time] for time in range(len(x))]) if outputs else blank[:0])
        ends.append(state)
    y = joining.stack(sequences, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(joining.stack(each, layout) for each in zip(*ends, strict=True))


@op("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> State:
    def step(cell: Cell, from_input: Tensor, state: State) -> State:
        return (cell.activations[0](cell.clipped(from_input + state[0] @ cell.weight + cell.bias)),)

    return _unrolled(step, ["Tanh"], (x, weights, recurrences, biases, lengths), [hidden], **attributes)


@op("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> State:
    def step(cell: Cell, from_input: Tensor, state: State) -> State:
        (gate, squash), (last,), size = cell.activations, state, state[0].shape[1]
        gated = 3 if linear_before_reset else 2
        inputs = _gates(from_input, 3)
        hiddens = _gates(last @ cell.weight[:, : gated * size] + cell.bias[: gated * size], gated)
        update, reset = (gate(cell.clipped(inputs[k] + hiddens[k])) for k in range(2))
        if linear_before_reset:
            recalled = reset * hiddens[2]
        else:
            recalled = (reset * last) @ cell.weight[:, 2 * size :] + cell.bias[2 * size :]
        return ((1 - update) * squash(cell.clipped(inputs[2] + recalled)) + update * last,)

    return _unrolled(step, ["Sigmoid", "Tanh"], (x, weights, recurrences, biases, lengths), [hidden], **attributes)


@op("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> State:
    def step(cell: Cell, from_input: Tensor, state: State) -> State:
        gate, squash, expose = cell.activations
        sums = _gates(from_input + state[0] @ cell.weight + cell.bias, 4)  # admit, reveal, keep, and the candidate

        def opened(k: int, seen: Tensor) -> Tensor:
            return gate(
                cell.clipped(sums[k] if peepholes is None else sums[k] + _gates(peepholes[cell.number], 3)[k] * seen)
            )

        admit = opened(0, state[1])
        kept = (1 - admit if input_forget else opened(2, state[1])) * state[1] + admit * squash(cell.clipped(sums[3]))
        return opened(1, kept) * expose(kept), kept

    inputs = x, weights, recurrences, biases, lengths
    return _unrolled(step, ["Sigmoid", "Tanh", "Tanh"], inputs, [hidden, memory], **attributes)
