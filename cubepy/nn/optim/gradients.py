"""What is done to gradients between `backward()` and a step. Each function gives new ones."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable

from cubepy.dsl.mathematics import isfinite, maximum, minimum, where
from cubepy.dsl.types import widened
from cubepy.errors import ArgumentError, GradientError
from cubepy.nn.arguments import in_range
from cubepy.nn.optim.optimizer import require_gradients
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Gradients, Vertex
from cubepy.tensors.ops.statistics import vector_norm
from cubepy.tensors.tensor import realize


def of_leaves(name: str, grads: Gradients) -> dict[Vertex, Tensor]:
    """Those of tensors made with `requires_grad=True`, in f32 at least."""
    require_gradients(name, grads)
    return {vertex: grad.astype(widened(grad.dtype)) for vertex, grad in grads._by_vertex.items() if vertex.is_leaf}


def mapped(name: str, grads: Gradients, change: Callable[[Tensor], Tensor]) -> Gradients:
    return Gradients({vertex: change(grad) for vertex, grad in of_leaves(name, grads).items()})


def add_grads(first: Gradients | None, second: Gradients) -> Gradients:
    """The sum, to accumulate over batches. `first` may be None, to start one."""
    total = {} if first is None else of_leaves("add_grads", first)
    for vertex, grad in of_leaves("add_grads", second).items():
        total[vertex] = total[vertex] + grad if vertex in total else grad
    realize(*total.values())  # or every batch's intermediate values would be held until the step
    return Gradients(total)


def grad_norm(grads: Gradients, norm_type: float = 2.0) -> Tensor:
    """The norm of all the gradients, as one vector."""
    if not isinstance(norm_type, numbers.Real) or not norm_type > 0:
        raise ArgumentError(f"norm_type must be a number above 0, not {norm_type!r}")
    parts = of_leaves("grad_norm", grads).values()
    if not parts:
        raise GradientError("there are no gradients to take the norm of")
    if norm_type == math.inf:
        largest: Tensor = functools.reduce(maximum, (vector_norm(part, ord=math.inf) for part in parts))
        return largest
    powers = ((part * part if norm_type == 2 else abs(part) ** norm_type).sum() for part in parts)
    total: Tensor = functools.reduce(operator.add, powers)
    return total ** (1 / norm_type)


def clip_grad_norm(grads: Gradients, max_norm: float, norm_type: float = 2.0) -> Gradients:
    """The gradients scaled down together, if their norm is above `max_norm`."""
    factor = minimum(in_range("max_norm", max_norm) / (grad_norm(grads, norm_type) + 1e-6), 1.0)
    realize(factor)
    return mapped("clip_grad_norm", grads, lambda grad: grad * factor)


def clip_grad_value(grads: Gradients, clip_value: float) -> Gradients:
    """Each element within `±clip_value`. Infinities stay, so that loss scaling still sees an overflow."""
    limit = in_range("clip_value", clip_value)
    return mapped("clip_grad_value", grads, lambda g: where(isfinite(g), minimum(maximum(g, -limit), limit), g))
