"""ATen's backward ops, from the gradients of the forward ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import backpropagate, grad_mode
from cubepy.tensors.ops import creation


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """Tensors are lazy, so the function's own result is computed only if a gradient needs it."""
    with grad_mode(True):
        leaves = [creation.tracked(each.detach(), True) for each in inputs]
        result = function(*leaves)
    with grad_mode(False):
        found = backpropagate({result._vertex: grad.astype(result.dtype)}) if result._vertex else {}
    return [found[x._vertex] if x._vertex in found else creation.zeros_like(x) for x in leaves]
