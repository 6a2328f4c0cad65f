"""One time step of each recurrent cell, and the loop over time. The layers and imported models both run these.

A *state* is a tuple of `(..., features)` tensors: the hidden state, and for an LSTM the cell state after it. A step
takes `from_input`, its input after a linear layer, and the `weight` and `bias` for the hidden state. Each of the three
has a block for each gate, and `order` says which block is whose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.dsl.mathematics import where
from cubepy.nn.layers.activation import sigmoid, tanh
from cubepy.nn.layers.linear import linear
from cubepy.runtime.sizes.symbols import highest, varies
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.custom import custom_op
from cubepy.tensors.ops.axes import unstack
from cubepy.tensors.ops.creation import full, zeros
from cubepy.tensors.ops.joining import pad, stack

State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]


def blocks(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Equal parts of the last axis."""
    return unstack(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), -2)


def rnn_step(
    from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None, activation: Activation = tanh
) -> State:
    return (activation(from_input + linear(state[0], weight, bias)),)


def gru_step(
    from_input: Tensor,
    state: State,
    weight: Tensor,
    bias: Tensor | None,
    gate: Activation = sigmoid,
    activation: Activation = tanh,
    *,
    order: Sequence[int] = (0, 1),
    linear_before_reset: bool = True,
) -> State:
    """`order` is that of the reset and update gates. The candidate's block is the last."""
    hidden, inputs = state[0], blocks(from_input, 3)
    gate_rows, candidate_rows = slice(2 * hidden.shape[-1]), slice(2 * hidden.shape[-1], None)

    def linear_of(x: Tensor, rows: slice) -> Tensor:
        return linear(x, weight[rows], None if bias is None else bias[rows])

    sums = linear(hidden, weight, bias) if linear_before_reset else linear_of(hidden, gate_rows)
    hiddens = blocks(sums, 3 if linear_before_reset else 2)
    reset, update = (gate(inputs[k] + hiddens[k]) for k in order)
    from_hidden = reset * hiddens[2] if linear_before_reset else linear_of(reset * hidden, candidate_rows)
    return ((1 - update) * activation(inputs[2] + from_hidden) + update * hidden,)


def lstm_step(
    from_input: Tensor,
    state: State,
    weight: Tensor,
    bias: Tensor | None,
    gate: Activation = sigmoid,
    activation: Activation = tanh,
    output_activation: Activation = tanh,
    *,
    order: Sequence[int] = (0, 1, 2, 3),
    peepholes: Sequence[Tensor] = (),
    is_coupled: bool = False,
) -> State:
    """`order` is that of the input gate, the forget gate, the candidate and the output gate.

    `peepholes` has each block's weight for the cell state. If `is_coupled`, the forget gate is 1 less the input gate.
    """
    hidden, cell = state
    input_block, forget_block, candidate_block, output_block = order
    sums = blocks(from_input + linear(hidden, weight, bias), 4)

    def gate_of(block: int, cell: Tensor) -> Tensor:
        return gate(sums[block] + peepholes[block] * cell if peepholes else sums[block])

    input_gate = gate_of(input_block, cell)
    forget_gate = 1 - input_gate if is_coupled else gate_of(forget_block, cell)
    cell = forget_gate * cell + input_gate * activation(sums[candidate_block])
    return gate_of(output_block, cell) * output_activation(cell), cell


@custom_op
def _time_steps(sequence: Tensor) -> tuple[Tensor, ...]:
    """`unstack` with one gradient for all steps. One for each slice would cost the square of the length."""
    return unstack(sequence)


@_time_steps.backward
def _(grads: tuple[Tensor, ...], steps: tuple[Tensor, ...], sequence: Tensor) -> Tensor:
    return stack(grads)


def unrolled(
    step: Callable[[Tensor, State], State],
    from_inputs: Tensor,
    state: State,
    is_reversed: bool,
    is_live: Tensor | None = None,
) -> tuple[Tensor, State]:
    """The hidden state at each time, and the last state. `from_inputs` comes from one matmul for all times.

    `is_live` has shape `(length, batch, 1)`. Where it is false, the output is 0 and the state stays as it was.
    """
    if varies(length := from_inputs.shape[0]):  # so the plan takes the most steps that there can be
        is_live = full((length, *[1] * state[0].ndim), True, device=from_inputs.device) if is_live is None else is_live
        padded, is_live = (
            pad(x, [(0, highest(length) - length)] + [(0, 0)] * (x.ndim - 1)) for x in (from_inputs, is_live)
        )
        hidden, state = unrolled(step, padded, state, is_reversed, is_live)
        return hidden[:length].copy(), state
    if not length:
        return zeros((0, *state[0].shape), state[0].dtype, device=state[0].device), state
    direction, outputs = -1 if is_reversed else 1, []
    for time, from_input in list(enumerate(_time_steps(from_inputs)))[::direction]:
        new = step(from_input, state)
        outputs.append(new[0] if is_live is None else where(is_live[time], new[0], 0))
        state = new if is_live is None else tuple(where(is_live[time], *pair) for pair in zip(new, state, strict=True))
    return stack(outputs[::direction]), state
