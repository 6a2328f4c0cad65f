"""Where a unit is. `forall` kernels have an index; `[count, dim]` kernels have cubes and planes."""

from __future__ import annotations

from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength
from cubepy.dsl.ir import Op
from cubepy.dsl.types import I32


def _require_position(context: Context, what: str) -> None:
    if not context.has_position:
        raise Diagnostic(
            f"{what} has no meaning in an elementwise function",
            "It sees only one element of each operand. Pass positions as a tensor, or write a @cb.kernel.",
        )


def require_cubes(context: Context, what: str) -> None:
    _require_position(context, what)
    if context.has_tiles:
        raise Diagnostic(
            f"{what} has no meaning in a `tiles` launch",
            "The compiler shares out the work. Use `cb.index()` and slices, or launch `kernel[cube_count, cube_dim]`.",
        )
    if context.geometry.rank:
        raise Diagnostic(
            f"{what} has no meaning in a `forall` launch",
            "Launch the kernel as `kernel[cube_count, cube_dim](...)`, or use `cb.index()` alone.",
        )


def position(context: Context, name: str) -> Any:
    require_cubes(context, f"`{name}`")
    if name == "CUBE_DIM":
        return context.geometry.units
    if name.startswith("CUBE_DIM"):
        return context.geometry.cube["XYZ".index(name[-1])]
    return Dynamic(context.build.emit(Op.POSITION, I32, detail=name), Strength.WEAK)


@lowers(intrinsics.index)
def _index(context: Context) -> Any:
    _require_position(context, "`cb.index()`")
    if not context.geometry.rank:
        raise Diagnostic(
            "`cb.index()` has no meaning in a `[count, dim]` launch",
            "Use `cb.ABSOLUTE_POS`, or launch the kernel as `kernel.forall(n)(...)`.",
        )
    axes = (context.build.emit(Op.POSITION, I32, detail=f"INDEX_{k}") for k in range(context.geometry.rank))
    index = tuple(Dynamic(axis, Strength.WEAK) for axis in axes)
    return index if len(index) > 1 else index[0]
