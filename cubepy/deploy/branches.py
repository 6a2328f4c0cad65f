"""A bundle cannot plan again, so export traces every side of each branch on a variable size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from cubepy.errors import ExportError, VariableSizeError
from cubepy.runtime.sizes.covering import Undecided, uncovered
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.symbols import Symbols

T = TypeVar("T")

MAX_PLANS = 16
_RANGE_GROWTH = 4  # each range may add a kernel to the file


def for_all_sizes(dims: Sequence[Dim], example: Sequence[int], trace: Callable[[Symbols], T]) -> list[T]:
    """The example's trace first."""
    plans = [Symbols(dims, example, _RANGE_GROWTH)]
    traces = [trace(plans[0])]
    while plans[0].guards and (sizes := _next_sizes(plans)) is not None:
        plans.append(Symbols(dims, sizes, _RANGE_GROWTH))
        try:
            traces.append(trace(plans[-1]))
        except (ExportError, VariableSizeError):
            raise
        except Exception as error:
            line = next(line for guard, line in plans[-2].guards.items() if not plans[-2].evaluator(sizes)(guard))
            where = " and ".join(f"`{dim.name}` is {size}" for dim, size in zip(dims, sizes, strict=True))
            raise ExportError(
                f"{line}: the model fails where {where}, with {type(error).__name__}: {error}\n"
                "Give bounds that leave such sizes out, with `min`, `max` or `multiple_of`, "
                "and one Dim for axes that must be equal."
            ) from error
    return traces


def _next_sizes(plans: Sequence[Symbols]) -> tuple[int, ...] | None:
    try:
        if (sizes := uncovered(plans)) is None or len(plans) < MAX_PLANS:
            return sizes
    except Undecided:
        pass
    ((line, _),) = Counter(line for plan in plans for line in plan.guards.values()).most_common(1)
    raise ExportError(
        f"{line}: the model branches on a variable size in more ways than a bundle's {MAX_PLANS} plans can cover. "
        "A loop over a size, or its use as a Python number, is a branch for each size. "
        "Narrow the bounds, or choose between values with `where`. For `int(size / 4)`, write `size // 4`."
    )
