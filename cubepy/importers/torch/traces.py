"""The traces of one model, and the choice among them for a call."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from cubepy.errors import ShapeError, TorchError
from cubepy.importers.torch import inputs
from cubepy.importers.torch.exported import Trace
from cubepy.importers.torch.inputs import Inputs
from cubepy.importers.torch.modes import Modes
from cubepy.importers.torch.tracing import Setting, Tracer
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.symbols import Size, highest, lowest, varies

Axis = tuple[int, int]  # an input's number, and one of its axes

_MAX_TRACES = 64


class _Kept(NamedTuple):
    setting: Setting
    trace: Trace
    free: frozenset[Axis]  # those that it was asked to let vary


class Traces:
    """With no tracer it has one, that of an exported program."""

    _guarded = ("_outer_settings",)

    def __init__(self, tracer: Tracer | None, only: Trace | None = None) -> None:
        self._outer_settings = tracer.outer_settings if tracer else ()
        self.tracer, self._only = tracer, only
        self._kept: list[_Kept] = []
        self._has_warned = False

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def holding_for(
        self, modes: Modes, tracked: Callable[[], frozenset[int | str]], given: Inputs, shapes: Sequence[Shape]
    ) -> Trace:
        """Where sizes are symbols, its conditions become guards of the plan."""
        trace, used = self._only, None
        while self.tracer is not None and (setting := self.tracer.setting(modes, tracked)) != used:
            trace, used = self._found_or_made(setting, given, shapes), setting  # which may show that more counts
        assert trace is not None
        for guard in trace.guards:
            if not guard.holds(shapes):
                names = inputs.leaf_names(given.arguments)
                found = ", ".join(f"`{name}` has shape {shape}" for name, shape in zip(names, shapes, strict=True))
                raise ShapeError(f"this program was exported for inputs with {guard.in_words(names)}, and {found}")
        return trace

    def _found_or_made(self, setting: Setting, given: Inputs, shapes: Sequence[Shape]) -> Trace:
        sizes = {(k, axis): size for k, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        plain = [tuple(map(_as_traced, shape)) for shape in shapes]
        needed = {axis for axis, size in sizes.items() if varies(size) and _as_traced(size) > 1}

        def find() -> Trace | None:
            fitting = (kept for kept in self._alike(setting, given, shapes) if kept.free >= needed)
            ranked = sorted(fitting, key=lambda kept: -len(kept.free))
            return next((each.trace for each in ranked if all(guard.holds(plain) for guard in each.trace.guards)), None)

        alike, symbolic = self._alike(setting, given, shapes), {axis for axis in sizes if varies(sizes[axis])}
        has_all = any(kept.free >= symbolic for kept in alike)
        if has_all and (trace := find()):
            return trace
        dims = given.dims() if given.shapes else _varying(sizes, alike)
        # A trace for a size of 1 would serve no other, so first one for 2 is tried.
        larger = [tuple(_at_least_two(dims.get((k, a)), n) for a, n in enumerate(own)) for k, own in enumerate(plain)]
        if larger != plain and not any(kept.free >= dims.keys() for kept in alike):
            with contextlib.suppress(TorchError):
                self._make(setting, given, larger, dims)
        return find() or self._make(setting, given, plain, dims)

    def _alike(self, setting: Setting, given: Inputs, shapes: Sequence[Shape]) -> list[_Kept]:
        key = setting, list(given.arguments.items()), list(given.dtypes), list(map(len, shapes))
        return [
            kept
            for kept in self._kept
            if (kept.setting, list(kept.trace.arguments.items()), kept.trace.dtypes, [*map(len, kept.trace.shapes)])
            == key
        ]

    def _make(self, setting: Setting, given: Inputs, shapes: Sequence[Shape], dims: dict[Axis, Dim]) -> Trace:
        assert self.tracer is not None
        free = {(k, axis): dim for (k, axis), dim in dims.items() if shapes[k][axis] > 1}  # 1 would broadcast
        by_input = [{axis: dim for (own, axis), dim in free.items() if own == k} for k in range(len(shapes))]
        trace = self.tracer.trace(setting, given.arguments, given.dtypes, shapes, by_input)
        self._kept = [*self._kept[1 - _MAX_TRACES :], _Kept(setting, trace, frozenset(free))]
        fixed = [
            (k, axis) for (k, axis), dim in free.items() if isinstance(trace.shapes[k][axis], int) and dim.sizes[2:]
        ]
        if fixed and not self._has_warned:
            self._has_warned, name = True, inputs.leaf_names(given.arguments)[fixed[0][0]]
            warnings.warn(
                f"the model uses axis {fixed[0][1]} of `{name}` as a Python int{trace.fixed_at and ' at '}"
                f"{trace.fixed_at}, so it is traced again for each size. Loops over a size do that. So do `len(x)` "
                "and `math.sqrt(n)`, for which you can write `x.shape[0]` and `n**0.5`.",
                stacklevel=2,
            )
        return trace


def _as_traced(size: int | Size) -> int:
    return size.symbols.as_traced(size.terms) if isinstance(size, Size) else size


def _at_least_two(dim: Dim | None, size: int) -> int:
    return size if dim is None or size > 1 else next((other for other in dim.sizes[:3] if other > 1), size)


def _varying(sizes: dict[Axis, int], earlier: Sequence[_Kept]) -> dict[Axis, Dim]:
    """The axes whose sizes are symbols, or were others before."""
    dims = {}
    for (k, axis), size in sizes.items():
        if varies(size):
            dims[k, axis] = inputs.any_size(f"size {size}", lowest(size), highest(size))
        elif any(kept.trace.shapes[k][axis] != size for kept in earlier):
            dims[k, axis] = inputs.any_size(f"axis {k}.{axis}")
    return dims
