"""`dynamic_shapes=`: which axes of a function's arguments are which dims."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cubepy.dsl.deferred import signature_of
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import trees

Pattern = tuple[int | Dim, ...]

_EXAMPLE = '{"x": {0: cb.Dim("batch", max=32)}}'


class Bound(NamedTuple):
    """The arguments of a call: their shapes with the dims in them, those dims, and the sizes that they have."""

    patterns: tuple[Pattern, ...]
    dims: tuple[Dim, ...]
    sizes: tuple[int, ...]


def shapes_of(patterns: Iterable[Pattern], dims: Iterable[Dim], sizes: Iterable[int]) -> list[Shape]:
    by_dim = dict(zip(dims, sizes, strict=True))
    return [tuple(by_dim[n] if isinstance(n, Dim) else n for n in pattern) for pattern in patterns]


def parameter_names(function: Callable[..., Any]) -> tuple[list[str], list[str], bool]:
    """Those that can be given by position, all of them, and whether it takes any other keyword."""
    if declared := getattr(function, "input_names", ()):  # an imported model's
        return list(declared), list(declared), True
    try:
        parameters = signature_of(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return [], [], True
    by_position = [
        f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name for p in parameters if p.kind < p.KEYWORD_ONLY
    ]
    names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
    return by_position, names, len(names) < len(parameters)


def _dims_in(axes: Any) -> Iterator[Dim]:
    if isinstance(axes, Dim):
        yield axes
    elif isinstance(axes, Mapping | list | tuple):
        for item in axes.values() if isinstance(axes, Mapping) else axes:
            yield from _dims_in(item)
    elif axes is not None:
        raise DTypeError(f"dynamic_shapes gives a cb.Dim or None for each axis, as in {_EXAMPLE}, and not {axes!r}")


class DynamicShapes:
    """Given by the parameters' names, or in their order. Each entry is nested as its argument is."""

    def __init__(self, function: Callable[..., Any], given: Any) -> None:
        if not isinstance(given, Mapping | list | tuple):
            raise DTypeError(f"dynamic_shapes is a dict such as {_EXAMPLE}, not a {type(given).__name__}")
        self._by_position, names, takes_any = parameter_names(function)
        self._names = names
        self._given, dims = given, dict.fromkeys(_dims_in(given))
        if isinstance(given, Mapping) and not takes_any and (unknown := [key for key in given if key not in names]):
            raise ArgumentError(f"dynamic_shapes names {unknown[0]!r}, and the parameters are {', '.join(names)}")
        if twins := [a for a in dims for b in dims if a.name == b.name and a != b]:
            raise ArgumentError(f"dynamic_shapes has two dims named {twins[0].name!r}, with different bounds")
        self.dims = tuple(dims)
        self._places = functools.lru_cache(maxsize=16)(self._find_places)
        self.bind = functools.lru_cache(maxsize=1024)(self._bind)

    def _entries(self, call: Any) -> list[tuple[str, Any]]:
        """For each tensor, a name and its entry."""
        (*_, positional), (_, keywords, by_keyword) = call[2]
        named: list[tuple[str, Any]] = list(zip(self._by_position, positional, strict=False))
        if named and named[-1][0].startswith("*"):
            named[-1] = named[-1][0][1:], (tuple, None, positional[len(named) - 1 :])
        else:
            named += [(f"argument {k}", tree) for k, tree in enumerate(positional)][len(named) :]
        named += zip(keywords, by_keyword, strict=True)
        entries = self._given
        if not isinstance(entries, Mapping):
            if len(entries) != len(named):
                raise ArgumentError(f"dynamic_shapes has {len(entries)} entries, for {len(named)} arguments")
            entries = {name: entry for (name, _), entry in zip(named, entries, strict=True)}
        elif unknown := [key for key in entries if key not in (*dict(named), *self._names)]:
            raise ArgumentError(f"dynamic_shapes names {unknown[0]!r}, and the call has {', '.join(dict(named))}")
        return [leaf for name, tree in named for leaf in _leaves(name, tree, entries.get(name))]

    def _find_places(self, call: trees.Tree, ranks: tuple[int, ...]) -> dict[Dim, list[tuple[int, int, str]]]:
        """For each dim, the arguments and the axes that have it."""
        places: dict[Dim, list[tuple[int, int, str]]] = {}
        for k, ((name, axes), rank) in enumerate(zip(self._entries(call), ranks, strict=True)):
            for axis, dim in _by_axis(name, axes, rank):
                places.setdefault(dim, []).append((k, axis % rank, f"axis {axis % rank} of `{name}`"))
        return places

    def _bind(self, call: trees.Tree, shapes: tuple[Shape, ...]) -> Bound:
        patterns: list[list[int | Dim]] = list(map(list, shapes))
        dims, sizes = [], []
        for dim, places in self._places(call, tuple(map(len, shapes))).items():
            k, axis, first = places[0]
            dim._require(size := shapes[k][axis], first)
            for k, axis, where in places:
                if shapes[k][axis] != size:
                    raise ShapeError(f"`{dim.name}` is {size} in {first}, and {shapes[k][axis]} in {where}")
                patterns[k][axis] = dim if len(dim.sizes) > 1 else size
            if len(dim.sizes) > 1:
                dims.append(dim)
                sizes.append(size)
        return Bound(tuple(map(tuple, patterns)), tuple(dims), tuple(sizes))


def _leaves(name: str, tree: trees.Tree, entry: Any) -> Iterator[tuple[str, Any]]:
    if tree is None:
        yield name, entry
        return
    kind, labels, branches = tree
    if kind is trees.OTHER:
        if labels[1] is not None and any(_dims_in(entry)):
            raise DTypeError(f"dynamic_shapes gives dims for `{name}`, which is a {labels[0].__name__} and no tensor")
        return
    keys = labels or getattr(kind, "_fields", range(len(branches)))
    if isinstance(entry, list | tuple) and len(entry) == len(branches):
        entry = dict(zip(keys, entry, strict=True))
    elif entry is not None and not (isinstance(entry, Mapping) and set(entry) <= set(keys)):
        raise ArgumentError(
            f"`{name}` is a {kind.__name__} of {len(branches)}, and its dynamic_shapes must be nested alike"
        )
    for key, branch in zip(keys, branches, strict=True):
        yield from _leaves(f"{name}[{key!r}]", branch, (entry or {}).get(key))


def _by_axis(name: str, axes: Any, rank: int) -> list[tuple[int, Dim]]:
    if isinstance(axes, list | tuple) and len(axes) == rank:
        axes = dict(enumerate(axes))
    if axes is not None and not (
        isinstance(axes, Mapping)
        and all(isinstance(axis, int) and -rank <= axis < rank for axis in axes)
        and all(isinstance(dim, Dim | None) for dim in axes.values())
    ):
        raise ShapeError(f"`{name}` has {rank} axes, and dynamic_shapes must give dims for those, as in {_EXAMPLE}")
    return [(axis, dim) for axis, dim in (axes or {}).items() if dim is not None]
