"""Makes a family of public functions, such as `conv1d` to `conv3d`, from the one function that they share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

First = TypeVar("First")
Rest = ParamSpec("Rest")
Result = TypeVar("Result")

_IMAGE_SHAPES = {1: "(N, C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


def variant(
    function: Callable[Concatenate[First, Rest], Result], first: First, name: str, docstring: str
) -> Callable[Rest, Result]:
    """`function` with its first argument fixed. Assign it to `name` in the same module, where pickle looks for it."""

    @functools.wraps(function)
    def fixed(*args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        return function(first, *args, **kwargs)

    signature = inspect.signature(function)
    vars(fixed)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    fixed.__name__ = fixed.__qualname__ = name
    fixed.__doc__ = docstring
    return fixed


def for_each_rank(function: Callable[Concatenate[int, Rest], Result], stem: str) -> list[Callable[Rest, Result]]:
    """Its variants for 1, 2 and 3 spatial axes. Its docstring may name their `{rank}` and their input's `{shape}`."""
    return [
        variant(function, rank, f"{stem}{rank}d", (function.__doc__ or "").format(rank=rank, shape=shape))
        for rank, shape in _IMAGE_SHAPES.items()
    ]
