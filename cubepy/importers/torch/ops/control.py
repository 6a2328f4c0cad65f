"""Ops that run programs of their own: branches, loops and backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.dsl.mathematics import where
from cubepy.errors import GradientError, TraceError
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.graph import Kind, Program
from cubepy.importers.torch.registry import op
from cubepy.importers.torch.running import run
from cubepy.runtime.replay.capture import capturing
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Opaque, recording
from cubepy.tensors.autodiff.custom import custom_op
from cubepy.tensors.ops import joining, views


def _only_if(is_taken: Tensor, operands: Sequence[Any]) -> list[Any]:
    """The branch that is not taken sends back no gradient, not even a NaN."""
    return [where(is_taken, x, x.detach()) if getattr(x, "requires_grad", False) else x for x in operands]


@op("higher_order::cond", Kind.MOVES)
def branch(condition: Any, if_true: Program, if_false: Program, operands: Sequence[Any], *, place: Place) -> list[Any]:
    """A plan cannot branch on a tensor, so it computes both sides and selects."""
    if not isinstance(condition, Tensor) or capturing.get() is None:
        return run(if_true if condition else if_false, operands, place)
    is_true = condition.reshape(()) != 0
    sides = run(if_true, _only_if(is_true, operands), place), run(if_false, _only_if(~is_true, operands), place)
    if any(getattr(a, "shape", a) != getattr(b, "shape", b) for a, b in zip(*sides, strict=True)):
        raise TraceError("its branches give different shapes, so it runs only eagerly, and not under cb.jit or export")
    return [where(is_true, a, b) if isinstance(a, Tensor) else a for a, b in zip(*sides, strict=True)]


@op("higher_order::while_loop", Kind.MOVES)
def loop(condition: Program, body: Program, carried: Sequence[Any], fixed: Sequence[Any], *, place: Place) -> Any:
    while run(condition, [*carried, *fixed], place)[0]:
        carried = run(body, [*carried, *fixed], place)
    return carried


@op("higher_order::scan", Kind.MOVES)
def scan(body: Program, carried: Sequence[Any], xs: Sequence[Tensor], fixed: Sequence[Any], *, place: Place) -> Any:
    steps = []
    for items in zip(*xs, strict=True):
        results = run(body, [*carried, *items, *fixed], place)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried, *map(joining.stack, zip(*steps, strict=True))]


@op("higher_order::map_impl", Kind.MOVES)
def for_each(body: Program, xs: Sequence[Tensor], fixed: Sequence[Any], *, place: Place) -> Any:
    return scan(body, [], xs, fixed, place=place)


@op("cubepy_import::with_gradient cubepy_import::cotangent", Kind.MOVES)
def with_gradient(
    results: list[Tensor], inputs: list[Tensor], backward: Program, saved: list[Any], problem: str, *, place: Place
) -> Any:
    """A `torch.autograd.Function`. Its cotangents are the inputs of `backward`, and never run."""

    @custom_op
    def function(*inputs: Tensor) -> list[Tensor]:
        return [each.detach() for each in results]

    @function.backward
    def gradients(grads: list[Tensor], *unused: Any) -> list[Any]:
        if problem:
            raise GradientError(problem)
        found = run(backward, [*grads, *saved], place)
        return [None if grad is None else views.sum_to(grad, x.shape) for grad, x in zip(found, inputs, strict=True)]

    return function(*inputs)


@op("cubepy_import::with_history cubepy_import::rewritten", Kind.MOVES)
def with_history(value: Tensor, old: Tensor) -> Any:
    @custom_op
    def function(old: Tensor) -> Tensor:
        return value.detach()

    function.backward(lambda grad, *unused: grad.astype(old.dtype))
    return function(old)


@op("cubepy_import::hooked", Kind.MOVES)
def hooked(x: Tensor) -> Tensor:
    return without_gradient(
        x,
        "this gradient passes a hook that the model has on a tensor or a module, which is not imported. Remove the "
        "hook, or write it as the backward of a torch.autograd.Function.",
    )


@op("cubepy_import::lost", Kind.MOVES)
def lost(x: Tensor, written: Tensor) -> Tensor:
    problem = "the model writes a tracked value into the result of detach(), so gradients end there. Clone that first."
    return Tensor._of(x._node, Opaque(problem)) if written.requires_grad and recording.get() else x


def without_gradient(x: Tensor, problem: str) -> Tensor:
    """A backward pass that reaches it raises."""
    return Tensor._of(x._node, Opaque(problem)) if x.requires_grad and recording.get() else x
