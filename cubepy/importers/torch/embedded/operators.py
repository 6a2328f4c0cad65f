"""`cubepy::call` and `cubepy::gradients`: what a cubepy function is in a graph that PyTorch traces.

PyTorch runs them through the host. The importer calls the function itself, so that its kernels join the plan.
"""

from __future__ import annotations

import operator
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch

from cubepy.dsl.types import I64
from cubepy.errors import TorchError
from cubepy.importers.torch.dtypes import DTYPES, Place
from cubepy.importers.torch.embedded.closures import Closure
from cubepy.importers.torch.embedded.seeding import new_seed
from cubepy.importers.torch.embedded.shape_inference import Inferred, inferred
from cubepy.importers.torch.embedded.transfers import downloaded, returned_dtype, uploaded
from cubepy.importers.torch.embedded.wrapped import Modes, Outcome, Wrapped, as_leaves, gradients
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.registry import op
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import grad_mode
from cubepy.tensors.ops import creation

_calls = weakref.WeakValueDictionary[str, "Call"]()


class Call:
    """A function with all that it is given besides its tensors' values and sizes. A graph has only its name."""

    def __init__(self, wrapped: Wrapped, tree: trees.Tree, modes: Modes, dtypes: Sequence[Any]) -> None:
        self._wrapped, self._tree, self._modes = wrapped, tree, modes
        self._dtypes = [DTYPES[dtype] for dtype in dtypes]
        self.name = f"{wrapped.name}#{uuid.uuid4().hex}"  # which means nothing to another process
        self.closure = Closure(wrapped, tree)
        _calls[self.name] = self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def run(self, inputs: Sequence[Tensor], seed: Any) -> Outcome:
        """An imported model may have become one of halves, and the function's kernels have not."""
        pairs = zip(inputs, self._dtypes, strict=True)
        given = [x if dtype is I64 or x.dtype is dtype else x.astype(dtype) for x, dtype in pairs]
        return self._wrapped.run(self._tree, self._modes, given, self._no_seed if seed is None else lambda: seed)

    def _no_seed(self) -> NoReturn:
        raise TorchError(
            f"`{self._wrapped.name}` draws random numbers, and drew none when PyTorch traced it. Compile or export it "
            "again, after torch.compiler.reset(). To switch a module's mode, give cb.to_torch the module itself."
        )

    def gradients(self, grads: Sequence[Any], inputs: Sequence[Tensor], seed: Any, wanted: Sequence[bool]) -> list[Any]:
        with grad_mode(True):
            outputs = self.run(leaves := as_leaves(inputs, wanted), seed).outputs
        found = zip(gradients(outputs, grads, leaves), leaves, wanted, strict=True)
        return [creation.zeros_like(x) if grad is None else grad for grad, x, is_wanted in found if is_wanted]

    def infer(self, examples: Sequence[Any]) -> Inferred:
        with self._wrapped.device:
            return inferred(lambda stand_ins: self.run(stand_ins, creation.zeros(2, int)), examples)

    def through_host(self, function: Any, *groups: Sequence[Any]) -> list[Any]:
        with self._wrapped.device as device, grad_mode(False):
            given = ([None if x is None else uploaded(x.clone(), Place(device)) for x in group] for group in groups)
            return [downloaded(x, returned_dtype(x.dtype)) for x in function(*given)]


def _named(name: str) -> Call:
    if (found := _calls.get(name)) is None:
        raise TorchError(
            f"this program calls `{name.rpartition('#')[0]}` through a cb.to_torch layer that is gone, or was in "
            "another process. Keep the layer while you use the program, or export a bundle, which holds its kernels."
        )
    return found


def _call(inputs: Sequence[Any], seed: Any, name: str) -> list[Any]:
    """The last result is the token of its closure."""
    (own := _named(name)).closure.require_repeatable()
    token = own.closure.watch()
    return [*own.through_host(lambda inputs, seed: own.run(inputs, seed[0]).outputs, inputs, [seed]), token(True)]


def _gradients(grads: Any, inputs: Sequence[Any], seed: Any, token: Any, wanted: Any, name: str) -> list[Any]:
    with (own := _named(name)).closure.as_at(token):
        return own.through_host(lambda dys, xs, seed: own.gradients(dys, xs, seed[0], wanted), grads, inputs, [seed])


_CALL = torch.library.custom_op(
    "cubepy::call", _call, mutates_args=(), schema="(Tensor[] inputs, Tensor? seed, str name) -> Tensor[]"
)
_GRADIENTS = torch.library.custom_op(
    "cubepy::gradients",
    _gradients,
    mutates_args=(),
    schema="(Tensor?[] grads, Tensor[] inputs, Tensor? seed, Tensor token, bool[] wanted, str name) -> Tensor[]",
)


def _fake_call(inputs: Sequence[Any], seed: Any, name: str) -> list[Any]:
    outputs = [*_named(name).infer(inputs).outputs, ([], torch.int32)]
    return [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in outputs]


def _fake_gradients(grads: Any, inputs: Sequence[Any], seed: Any, token: Any, wanted: Any, name: str) -> list[Any]:
    return [x.new_empty(x.shape) for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.call, ctx.wanted = _named(inputs[2]), [x.requires_grad for x in inputs[0]]
    ctx.save_for_backward(*inputs[0], inputs[1], output[-1])


def _backward(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    *inputs, seed, token = ctx.saved_tensors
    found = iter(_GRADIENTS(list(grads[:-1]), inputs, seed, token, ctx.wanted, ctx.call.name))
    return [next(found) if is_wanted else None for is_wanted in ctx.wanted], None, None


_CALL.register_fake(_fake_call)
_GRADIENTS.register_fake(_fake_gradients)
_CALL.register_autograd(_backward, setup_context=_save)


def traced(wrapped: Wrapped, tree: trees.Tree, modes: Modes, inputs: Sequence[Any]) -> tuple[Outcome, list[Any]]:
    """Puts a call into the graph that is being traced."""
    key = tree, modes, tuple(x.dtype for x in inputs)
    own = wrapped.calls[key] = wrapped.calls.get(key) or Call(wrapped, *key)
    outcome = own.infer(inputs).outcome
    given = [
        x.clone() if k in outcome.written else x for k, x in enumerate(inputs)
    ]  # the gradients need the old values
    return outcome, _CALL(given, new_seed() if outcome.is_random else None, own.name)[:-1]


def closures_called(nodes: Sequence[Any]) -> list[Closure]:
    return [_named(node.args[-1]).closure for node in nodes if node.target is torch.ops.cubepy.call.default]


def tokens_given(outputs: Sequence[Any]) -> dict[int, Closure]:
    """Those among a graph's outputs, by position. A plan gives zeros in their place."""
    calls = {k: x.args for k, x in enumerate(outputs) if getattr(x, "target", None) is operator.getitem}
    return {
        k: _named(node.args[-1]).closure
        for k, (node, number) in calls.items()
        if node.target is torch.ops.cubepy.call.default and number == len(node.meta["val"]) - 1
    }


def tokens_taken(placeholders: Sequence[Any]) -> dict[int, Closure]:
    return {
        k: _named(node.args[-1]).closure
        for k, x in enumerate(placeholders)
        for node in x.users
        if node.target is torch.ops.cubepy.gradients.default and node.args[3] is x
    }


def _held(node: Any) -> dict[str, Any]:
    """A program keeps the function alive."""
    return {"own": _named(node.args[-1])}


@op("cubepy::call", Kind.MOVES, prepare=_held)
def call(inputs: list[Tensor], seed: Tensor | None, name: str, *, own: Call) -> list[Tensor]:
    return [*own.run(inputs, seed).outputs, creation.zeros((), int)]


@op("cubepy::gradients", Kind.MOVES, prepare=_held)
def call_gradients(grads: Any, inputs: Any, seed: Any, token: Any, wanted: Any, name: str, *, own: Call) -> Any:
    return own.gradients(grads, inputs, seed, wanted)
