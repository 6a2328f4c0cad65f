"""The shapes of what a cubepy function gives, for PyTorch's symbolic sizes. It is traced with `Size`s for them."""

from __future__ import annotations

import builtins
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cubepy.dsl.types import I32, I64
from cubepy.errors import CubeError, VariableSizeError
from cubepy.importers.torch.dtypes import DTYPES
from cubepy.importers.torch.embedded.buckets import expression
from cubepy.importers.torch.embedded.transfers import returned_dtype
from cubepy.importers.torch.embedded.wrapped import Outcome
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.symbols import Size, Symbols
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import grad_mode
from cubepy.tensors.jit.tracing import Trace
from cubepy.tensors.ops import creation

# A `Dim` needs a bound, at which every array must still fit. Where PyTorch has none, the first that does is taken.
_BOUNDS = (1 << 24, 1 << 20, 1 << 16, 1 << 13, 1 << 10, 1 << 7)
_PYTHONS_OWN = {(builtins, "max"): max, (builtins, "min"): min, (math, "pow"): math.pow}


class Inferred(NamedTuple):
    outcome: Outcome  # with no outputs
    outputs: list[tuple[list[Any], Any]]  # the shape and the dtype of each


@contextlib.contextmanager
def _unpatched() -> Iterator[None]:
    """`torch.export` replaces some of Python's functions while it traces, and kernels that call them compile here."""
    found = {place: getattr(*place) for place in _PYTHONS_OWN}
    try:
        for (module, name), function in _PYTHONS_OWN.items():
            setattr(module, name, function)
        yield
    finally:
        for (module, name), function in found.items():
            setattr(module, name, function)


@_unpatched()
def inferred(function: Callable[[list[Tensor]], Outcome], examples: Sequence[Any]) -> Inferred:
    """PyTorch gets guards for what was assumed of the sizes."""
    sizes = {expression(n): n for x in examples for n in x.shape if expression(n).free_symbols}
    for bound in _BOUNDS if sizes else ():
        try:
            return _within(bound, function, examples, sizes)
        except VariableSizeError:
            break
        except CubeError:
            continue
    return _within(0, function, examples, {})  # which fixes the sizes, or raises the function's own error


def _dim(name: str, size: Any, bound: int) -> Dim:
    known = size.node.shape_env.bound_sympy(size.node.expr)
    highest = max(bound, 1 << size.node.hint.bit_length())
    lowest = max(int(known.lower), 0) if known.lower.is_Integer else 0
    return Dim(name, min=lowest, max=min(int(known.upper), highest) if known.upper.is_Integer else highest)


def _within(bound: int, function: Callable[..., Outcome], examples: Sequence[Any], sizes: dict[Any, Any]) -> Inferred:
    dims = [_dim(str(each), size, bound) for each, size in sizes.items()]
    symbols, found = Symbols(dims, [size.node.hint for size in sizes.values()]), []
    own = dict(zip(sizes, symbols.sizes, strict=True))
    shapes = [tuple(own[expression(n)] if expression(n) in own else int(n) for n in x.shape) for x in examples]

    def record(stand_ins: list[Tensor]) -> None:
        outcome = function(stand_ins)
        found.append(Inferred(outcome._replace(outputs=[]), [(list(x.shape), x.dtype) for x in outcome.outputs]))

    arguments = [creation.zeros((), I32 if DTYPES[x.dtype] is I64 else DTYPES[x.dtype]) for x in examples]
    with symbols.active() if sizes else contextlib.nullcontext(), grad_mode(False):
        Trace(record, trees.flatten(((arguments,), {}), []), arguments, (), None, shapes)
    value = symbols.evaluator(list(sizes.values()))
    for size, dim in zip(sizes.values(), dims, strict=True):
        torch._check(size <= dim.max)
    for guard in symbols.guards:
        torch._check(value(guard) == 1)
    outcome, outputs = found[0]
    return Inferred(
        outcome,
        [
            ([value(n.terms) if type(n) is Size else n for n in shape], returned_dtype(dtype))
            for shape, dtype in outputs
        ],
    )
