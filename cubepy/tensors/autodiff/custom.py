"""`@cb.custom_op`: any function of tensors, such as one that launches kernels, with a gradient that the user writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.deferred import signature_of
from cubepy.errors import ArgumentError, DTypeError, GradientError
from cubepy.tensors import trees
from cubepy.tensors.aliases import require_independent
from cubepy.tensors.autodiff.backward import Joint, Opaque, Outlet, Vertex, recording
from cubepy.tensors.graph import Node
from cubepy.tensors.ops.creation import zeros_like
from cubepy.tensors.tensor import Tensor


class CustomOp:
    _guarded = ("_backward",)

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DTypeError(f"custom_op takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "custom_op")
        self._backward: Callable[..., Any] | None = None

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates `function(grad, result, *arguments)`, which returns a gradient or None for each tensor argument."""
        self._backward = function
        return function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not recording.get():
            return self._function(*args, **keywords)
        try:  # by position where they can be, so that the gradients' order does not depend on the call
            bound = signature_of(self._function).bind(*args, **keywords)
        except TypeError as error:
            raise DTypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        given: list[Tensor] = []
        call = trees.flatten((bound.args, bound.kwargs), given)
        inputs, parents = [x._node for x in given], tuple(x._vertex for x in given)
        # Untracked stand-ins, so that a result which is tracked all the same must have used some other tensor.
        stand_ins = {id(x): x.detach() for x in given}
        passed = [stand_ins[id(x)] for x in given]
        args, keywords = trees.unflatten(call, iter(passed))
        saved = trees.with_arrays_copied(call) if any(parents) else call
        results: list[Tensor] = []
        tree = trees.flatten(self._function(*args, **keywords), results)
        if not trees.still_holds((args, keywords), call, passed):
            raise ArgumentError(f"`{self._name}` cannot change a list, dict or dataclass that it is given. Return one.")
        written = {id(x): x for x, before in zip(given, inputs, strict=True) if stand_ins[id(x)]._node is not before}
        require_independent(f"`{self._name}`", list(written.values()), given)
        for x in written.values():
            is_tracked = any(parents) and x.dtype.is_float
            x._assign(Tensor._of(stand_ins[id(x)]._node, Opaque(self._written()) if is_tracked else None))

        joint = _Call(self, parents, saved, inputs, tree, [result._node for result in results]).joint()
        outlets = []
        for number, result in enumerate(results):
            vertex = Outlet(joint, number) if any(parents) and result.dtype.is_float else None
            outlets.append(Tensor._of(result._node, Opaque(self._captured()) if result.requires_grad else vertex))
        return trees.unflatten(tree, iter(outlets))

    def _written(self) -> str:
        return f"the loss depends on an argument that `{self._name}` wrote. Use what it returns instead."

    def _captured(self) -> str:
        return f"`{self._name}` uses a tracked tensor that is not one of its arguments. Pass it in, or .detach() it."


class _Call(NamedTuple):
    """What the gradient needs of one call."""

    op: CustomOp
    parents: tuple[Vertex | None, ...]
    arguments: trees.Tree
    inputs: list[Node]
    results: trees.Tree
    outputs: list[Node]

    def joint(self) -> Joint:
        return Joint(self.parents, self.backward)

    def backward(self, grads: dict[int, Tensor], wanted: list[bool]) -> Sequence[Any]:
        name, backward = self.op._name, self.op._backward
        if backward is None:
            raise GradientError(f"`{name}` has no gradient. Give it one with @{name}.backward.")
        is_nested, joint = recording.get(), self.joint()
        results = [
            Tensor._of(n, Outlet(joint, k) if is_nested and n.dtype.is_float else None)
            for k, n in enumerate(self.outputs)
        ]
        inputs = [Tensor._of(n, p if is_nested else None) for n, p in zip(self.inputs, self.parents, strict=True)]
        # Copies, since the user may write to them.
        copies = (grads[k].copy() if k in grads else zeros_like(result) for k, result in enumerate(results))
        grad, result = trees.unflatten(self.results, copies), trees.unflatten(self.results, iter(results))
        args, keywords = trees.unflatten(self.arguments, iter(inputs))
        answer = backward(grad, result, *args, **keywords)
        parts: list[Any] = []
        trees.flatten(answer, parts, also=type(None))
        where = f"the backward of `{name}`"
        if len(parts) != len(inputs):
            raise GradientError(
                f"{where} must return a tensor or None for each of {len(inputs)} tensor arguments, not {len(parts)}"
            )
        for number, (part, x) in enumerate(zip(parts, inputs, strict=True)):
            if part is not None and part.shape != x.shape:
                raise GradientError(
                    f"{where} gave shape {part.shape} for tensor argument {number}, which has shape {x.shape}"
                )
        return [None if part is None else part.astype(x.dtype) for part, x in zip(parts, inputs, strict=True)]


def custom_op(function: Callable[..., Any]) -> CustomOp:
    """Make a function of tensors one differentiable op. Give its gradient with `@function.backward`."""
    return CustomOp(function)
