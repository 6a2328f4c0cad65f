"""`cb.grad` and `cb.value_and_grad`: gradients as functions, which nest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import Opaque, Vertex, backpropagate, grad_mode, recording
from cubepy.tensors.gates import seed_for
from cubepy.tensors.ops.arithmetic import CAST
from cubepy.tensors.ops.creation import tensor, zeros_like
from cubepy.tensors.tensor import Tensor


def value_and_grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `function`'s one number, and its gradient for the arguments at `argnums`.

    An argument can be a tensor, or tuples, lists, dicts and dataclasses of them; its gradient has the same form.
    With `has_aux`, `function` returns the number and something else, and that pair is the value.
    """
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    if not callable(function):
        raise DTypeError(f"grad takes a function, not a {type(function).__name__}. For a tensor, use .backward().")
    if not positions or any(type(k) is not int or k < 0 for k in positions) or len(set(positions)) < len(positions):
        raise ArgumentError(f"argnums must be a position from 0 up, or a tuple of different ones, not {argnums!r}")

    @functools.wraps(function, updated=())
    def differentiate(*args: Any, **keywords: Any) -> Any:
        if max(positions) >= len(args):
            raise ArgumentError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
        given: list[Any] = []
        tree = trees.flatten([args[k] for k in positions], given, also=(float, np.floating, *HOST_ARRAYS))
        inputs = [_watched(value) for value in given]
        if not inputs:
            raise DTypeError(f"there is no tensor or float to differentiate for at argnums={argnums}")
        ends: dict[Any, Tensor] = {each._vertex: zeros_like(each) for each in inputs}
        chosen = dict(zip(positions, trees.unflatten(tree, iter(inputs)), strict=True))
        with grad_mode(True):
            value = function(*(chosen.get(k, arg) for k, arg in enumerate(args)), **keywords)
        loss = _one_number(value, has_aux)
        within, leads_outside = _between([loss._vertex], set(ends))
        # The results need gradients of their own only if something outside this call is tracked.
        is_nested = leads_outside and recording.get()
        found: dict[Any, Tensor] = {}
        if loss._vertex is not None and loss._vertex in within:
            with grad_mode(is_nested):
                found = backpropagate({loss._vertex: seed_for(loss)}, ends, within)
        grads = trees.unflatten(tree, (found.get(vertex, zeros).copy() for vertex, zeros in ends.items()))
        if not is_nested:
            results: list[Tensor] = []
            form = trees.flatten(value, results)
            # The other result may depend on something tracked that the number does not.
            if not (has_aux and recording.get() and _between([x._vertex for x in results], set(ends))[1]):
                value = trees.unflatten(form, map(Tensor.detach, results))
        return value, tuple(grads) if isinstance(argnums, tuple) else grads[0]

    return differentiate


def grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, but it gives only the gradient; with `has_aux`, the gradient and the other result."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        value, grads = both(*args, **keywords)
        return (grads, value[1]) if has_aux else grads

    return gradient


def _watched(value: Any) -> Tensor:
    """With a vertex of its own, so that other uses of the same tensor count as constants."""
    x = value if isinstance(value, Tensor) else tensor(value)
    if not x.dtype.is_float:
        raise DTypeError(f"only floats have gradients, not {x.dtype}. Convert the argument with .astype(float).")
    return Tensor._of(x._node, Vertex(CAST, (x._vertex,), (x._node,), x._node, (x.dtype,)))


def _one_number(value: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise DTypeError("with has_aux=True, the function must return a pair: the number, and anything else")
    loss = value[0] if has_aux else value
    if not isinstance(loss, Tensor) or not loss.dtype.is_float:
        what = f"a tensor of {loss.dtype}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        advice = " Pass has_aux=True to return more." * isinstance(loss, tuple)
        raise DTypeError(f"the function must return a tensor of one float, not {what}.{advice}")
    if loss.size != 1:
        raise ShapeError(f"the function must return one number, not shape {loss.shape}. Use .sum() or .mean().")
    return loss


def _between(starts: list[Vertex | None], ends: set[Vertex]) -> tuple[set[Any], bool]:
    """The vertices on paths from the starts to the ends, and whether any path leads elsewhere or beyond."""
    oldest = min(vertex.age for vertex in ends)
    seen, stack, leads_outside = set(), starts.copy(), False
    while stack:
        if (vertex := stack.pop()) is not None and vertex not in seen:
            if vertex.age < oldest or vertex.is_leaf:
                leads_outside = True
            else:
                seen.add(vertex)
                stack += vertex.parents
    within: set[Any] = set()
    for vertex in sorted(seen, key=lambda each: each.age):
        if vertex in ends or isinstance(vertex, Opaque) or not within.isdisjoint(vertex.parents):
            within.add(vertex)
    return within, leads_outside
