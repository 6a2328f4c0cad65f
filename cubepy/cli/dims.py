"""`--dim` and `--axis`: the sizes that vary in a bundle, and the axes of its inputs that have them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError
from cubepy.runtime.sizes.dims import Dim

HELP = "bounds for a size that the ONNX file names, or an example, as in f32[batch,64]. Add /N for multiples of N."
_BOUNDS = re.compile(r"(?:([0-9]{1,18})\.\.)?([0-9]{1,18})(?:/([0-9]{1,18}))?")
_TYPE = re.compile(r"(?:([^=]*)=)?(\w+)\[([\w,\s]*)\]")


def parse_dim(name: str, text: str) -> Dim:
    if not (match := _BOUNDS.fullmatch(text)):
        raise ArgumentError(f"--dim takes bounds such as {name}=512, {name}=8..512 or {name}=8..512/8, not {text!r}")
    return Dim(name, min=int(match[1] or 1), max=int(match[2]), multiple_of=int(match[3] or 1))


class Bounds:
    def __init__(self, dims: Mapping[str, str], axes: Mapping[str, str]) -> None:
        self._dims = {name: parse_dim(name, text) for name, text in dims.items()}
        # For made-up examples: small, but with the data of two rows or places, where that is allowed.
        self._sizes = {name: next((n for n in dim.sizes if n > 1), dim.sizes[-1]) for name, dim in self._dims.items()}
        self._axes: dict[tuple[str, int], Dim] = {}  # by an input's name or position, and its axis
        self._declared: list[str] = []
        for where, name in axes.items():
            if not (match := re.fullmatch(r"(.+):(-?[0-9]{1,2})", where)):
                raise ArgumentError(f"--axis takes an input's name or position and an axis, as in x:0, not {where!r}")
            self._axes[match[1], int(match[2])] = self._named(name)

    def _named(self, name: str) -> Dim:
        if name not in self._dims:
            raise ArgumentError(f"the size `{name}` has no bounds. Give them as --dim {name}=MAX.")
        return self._dims[name]

    def sized(self, words: Iterable[str]) -> list[str]:
        """The examples, with a number for each name in a type such as `f32[batch,64]`."""
        found, unnamed = [], 0
        for word in words:
            if not os.path.exists(word) and (match := _TYPE.fullmatch(word)):
                sizes = match[3].replace(",", " ").split()
                for axis, size in enumerate(sizes):
                    if not size.isdigit():
                        self._axes[match[1] or str(unnamed), axis] = self._named(size)
                word = f"{word[: match.start(3)]}{','.join(str(self._sizes.get(size, size)) for size in sizes)}]"
            unnamed += "=" not in word or os.path.exists(word)
            found.append(word)
        return found

    def declare(self, shapes: Mapping[str, Any], given: Mapping[str, HostArray]) -> dict[str, int]:
        """Takes the axes that a model's file names. Gives a size for each dim, which is an example's if one has it."""
        sizes = dict(self._sizes)
        for name, shape in shapes.items():
            for axis, size in enumerate(shape or ()):
                self._declared += [size] * isinstance(size, str)
                if size in self._dims:
                    self._axes.setdefault((name, axis), self._dims[size])
                    if name in given and axis < given[name].ndim:
                        sizes[size] = given[name].shape[axis]
        return sizes

    def require_used(self) -> None:
        if unused := [name for name, dim in self._dims.items() if dim not in self._axes.values()]:
            known = f" The model names {', '.join(dict.fromkeys(self._declared))}." if self._declared else ""
            raise ArgumentError(
                f"no axis is named `{unused[0]}`.{known} To name one, add --axis INPUT:AXIS={unused[0]}."
            )

    def dynamic_shapes(self, example: Any) -> Any:
        """For a list of arrays, or a dict of them."""
        self.require_used()
        positions = list(map(str, range(len(example))))
        names = list(example) if isinstance(example, dict) else positions
        found: dict[str, dict[int, Dim]] = {name: {} for name in names}
        for (given, axis), dim in self._axes.items():
            if given not in (*names, *positions):
                raise ArgumentError(f"--axis names the input {given!r}, and the inputs are {', '.join(names)}")
            found[given if given in names else names[int(given)]][axis] = dim
        return None if not self._axes else found if isinstance(example, dict) else list(found.values())
