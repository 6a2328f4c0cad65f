"""Recurrent layers and their cells: the weights and checks around `recurrent_steps`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

from cubepy.dsl.annotations import DType
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.nn.arguments import as_probability
from cubepy.nn.layers.activation import relu, tanh
from cubepy.nn.layers.dropout import dropout
from cubepy.nn.layers.linear import linear
from cubepy.nn.layers.recurrent_steps import State, gru_step, lstm_step, rnn_step, unrolled
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import Where, zeros
from cubepy.tensors.ops.distributions import uniform
from cubepy.tensors.ops.joining import concat, stack

_NONLINEARITIES = {"tanh": tanh, "relu": relu}


def _as_nonlinearity(name: str) -> str:
    if not isinstance(name, str) or name not in _NONLINEARITIES:
        raise ArgumentError(f'the nonlinearity must be "tanh" or "relu", not {name!r}')
    return name


class _Recurrent(Module):
    """What cells and layers share. Their weights differ by a suffix, such as `_l1_reverse`."""

    _gate_count = 1
    proj_size = 0
    nonlinearity = "tanh"
    _given: Iterator[Tensor] | None = None

    @classmethod
    def _with_weights(cls, name: str, weights: Sequence[Tensor], **options: Any) -> Self:
        """One that has these weights, in the order of `parameters()`, in place of new ones."""
        if len(weights) < 2:
            raise ArgumentError(f"{name} takes a list of weights, in the order of the layer's `parameters()`")
        for weight in weights:
            require_tensor(f"each weight of {name}", weight)
        if weights[0].ndim != 2 or weights[1].ndim != 2 or len(weights[0]) % cls._gate_count:
            wanted = f"({cls._gate_count} * hidden_size, features)"
            raise ShapeError(f"{name} takes weights of shape {wanted}, not {weights[0].shape} and {weights[1].shape}")
        hidden_size = len(weights[0]) // cls._gate_count
        if cls is LSTM and weights[1].shape[1] != hidden_size:
            options["proj_size"] = weights[1].shape[1]
        layer = cls.__new__(cls)
        layer._given = iter(weights)
        cls.__init__(layer, weights[0].shape[1], hidden_size, **options)
        if spare := len(list(layer._given)):
            raise ArgumentError(f"with these options, {name} takes {len(weights) - spare} weights, not {len(weights)}")
        return layer

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = as_integer("input_size", input_size, 1)
        self.hidden_size, self.bias = as_integer("hidden_size", hidden_size, 1), bias

    def _add_weights(self, suffix: str, input_size: int, device: Where, dtype: DType) -> None:
        rows, bound = self._gate_count * self.hidden_size, self.hidden_size**-0.5
        shapes: dict[str, Shape] = {"weight_ih": (rows, input_size), "weight_hh": (rows, self._state_sizes()[0])}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        for name, shape in shapes.items():
            if self._given is None:
                weight: Tensor | None = Parameter(uniform(shape, low=-bound, high=bound, dtype=dtype, device=device))
            elif (weight := next(self._given, None)) is None or weight.shape != shape:
                found = "it is missing" if weight is None else f"it has {weight.shape}"
                raise ShapeError(f"with these options, {name}{suffix} must have shape {shape}, but {found}")
            setattr(self, name + suffix, weight)

    def _state_sizes(self) -> tuple[int, ...]:
        return (self.proj_size or self.hidden_size, self.hidden_size) if self._gate_count == 4 else (self.hidden_size,)

    def _weights(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None)

    def _step(self, from_input: Tensor, state: State, suffix: str = "") -> State:
        weight, bias = self._weights(f"hh{suffix}")
        if self._gate_count == 1:
            return rnn_step(from_input, state, weight, bias, _NONLINEARITIES[self.nonlinearity])
        if self._gate_count == 3:
            return gru_step(from_input, state, weight, bias)
        hidden, cell = lstm_step(from_input, state, weight, bias)
        return linear(hidden, *self._weights(f"hr{suffix}")) if self.proj_size else hidden, cell

    def _require_input(self, input: Tensor, *forms: tuple[str, ...]) -> None:
        name = type(self).__name__
        require_tensor(name, input)
        if not input.dtype.is_float:
            raise DTypeError(f"{name} takes floats, not {input.dtype}. Pass tokens through an Embedding first.")
        if input.ndim - 1 not in map(len, forms) or input.shape[-1] != self.input_size:
            wanted = " or ".join(f"({', '.join([*form, str(self.input_size)])})" for form in forms)
            raise ShapeError(f"this {name} takes an input of shape {wanted}, not {input.shape}")

    def _first_state(self, hx: Any, leading: Shape, input: Tensor) -> State:
        shapes = [(*leading, size) for size in self._state_sizes()]
        if hx is None:
            return tuple(zeros(shape, input.dtype, device=input.device) for shape in shapes)
        if len(shapes) == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise DTypeError("the state of an LSTM is a pair of tensors: the hidden state and the cell state")
        state = tuple(hx) if len(shapes) == 2 else (hx,)
        for name, part, shape in zip(("hidden state", "cell state"), state, shapes, strict=False):
            require_tensor(f"the {name}", part)
            if part.shape != shape:
                raise ShapeError(f"for this input, the {name} must have shape {shape}, not {part.shape}")
        return state

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + ", bias=False" * (not self.bias)


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Where = None, dtype: DType = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", self.input_size, device, dtype)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, for an input of shape `(batch, input_size)` or `(input_size,)`."""
        self._require_input(input, ("batch",), ())
        state = self._first_state(hx, input.shape[:-1], input)
        state = self._step(linear(input, *self._weights("ih")), state)
        return state if len(state) == 2 else state[0]


class RNNCell(_Cell):
    """`h = tanh(linear(x) + linear(h))`, or with `relu`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        self.nonlinearity = _as_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of a `GRU`."""

    _gate_count = 3


class LSTMCell(_Cell):
    """One step of an `LSTM`. Its state is the pair `(h, c)`."""

    _gate_count = 4


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.num_layers, self.dropout = as_integer("num_layers", num_layers, 1), as_probability(dropout)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        features = self.input_size
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, features, device, dtype)
            features = self._state_sizes()[0] * len(self._suffixes(layer))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's output at each step, and the last state of shape `(layers * directions, batch, size)`."""
        self._require_input(input, ("batch", "length") if self.batch_first else ("length", "batch"), ("length",))
        x = input.swapaxes(0, -2) if self.batch_first else input
        if not x.shape[0]:
            raise ShapeError(f"{type(self).__name__} needs at least one step, and shape {input.shape} has none")
        runs = self.num_layers * len(self._suffixes(0))
        first = self._first_state(hx, (runs, *x.shape[1:-1]), input)

        ends: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for suffix in self._suffixes(layer):
                output, end = self._run(x, tuple(part[len(ends)] for part in first), suffix)
                outputs.append(output)
                ends.append(end)
            x = concat(outputs, axis=-1) if self.bidirectional else outputs[0]

        last = tuple(stack(parts) for parts in zip(*ends, strict=True))
        x = x.swapaxes(0, -2) if self.batch_first else x
        return x.copy(), last if len(last) == 2 else last[0]

    def _run(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        """One layer in one direction."""
        step = functools.partial(self._step, suffix=suffix)
        return unrolled(step, linear(x, *self._weights(f"ih{suffix}")), state, suffix.endswith("_reverse"))

    def extra_repr(self) -> str:
        names = ("num_layers", "batch_first", "dropout", "bidirectional", "proj_size")
        return super().extra_repr() + "".join(f", {name}={value}" for name in names if (value := getattr(self, name)))


class RNN(_Layers):
    """`h = tanh(linear(x) + linear(h))` at each step, or with `relu`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        self.nonlinearity = _as_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype)


class GRU(_Layers):
    """Gated recurrent units. The rows of each weight are those of the reset, update and new gates."""

    _gate_count = 3


class LSTM(_Layers):
    """Long short-term memory, whose state is the pair `(h, c)`. With `proj_size`, `h` is projected to that size.

    The rows of each weight are those of the input, forget, cell and output gates.
    """

    _gate_count = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        self.proj_size = as_integer("proj_size", proj_size, 0)
        if self.proj_size >= as_integer("hidden_size", hidden_size, 1):
            raise ArgumentError(f"proj_size, {proj_size}, must be less than hidden_size, {hidden_size}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype)
