"""Tiles that branches and loops carry, and the cases in which NumPy's sharing of elements would show.

In the IR a tile is a value. In NumPy it is an object that several names may share, or a view of an array. Where a
program could tell the two apart, it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cubepy.dsl.frontend import tiles
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.promotion import Typing, meet, typing_of
from cubepy.dsl.frontend.values import Diagnostic, Strength, Struct, Tile, Unusable, describe_tile
from cubepy.dsl.ir import Constant, Memory, Variable, instructions
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.types import I32, TileType


@dataclass(frozen=True)
class StoredTile:
    """A tile that lives in variables. Without them, it describes one that will."""

    type: TileType
    rank: int
    fixed: tuple[int | None, ...]  # each length, if it is the same on all paths
    owners: frozenset[Any]
    variables: tuple[Variable, ...] = field(default=(), compare=False)  # the elements, then the lengths


def _fixed_lengths(value: Any) -> tuple[int | None, ...]:
    if type(value) is Tile:
        return tuple(int(length.value) if isinstance(length, Constant) else None for length in value.lengths)
    return value.fixed if type(value) is StoredTile else (1, 1)


def unify(values: list[Any]) -> StoredTile | Unusable:
    """A number among them counts as a tile whose lengths are 1."""
    held = [value for value in values if type(value) in (Tile, StoredTile)]
    first, shape = held[0], tiles.common_shape([tile.type.shape for tile in held])
    dtype = first.type.element
    if shape is None or any((tile.rank, tile.type.element) != (first.rank, dtype) for tile in held):
        kinds = dict.fromkeys(describe_tile(tile.type, tile.rank) for tile in held)
        return Unusable(
            f"is {' on one path and '.join(kinds)} on another",
            "Give it one shape and dtype, with `.astype(...)` if need be. Or start it from a literal, such as 0.0.",
        )
    for number in (typing_of(value) for value in values if type(value) not in (Tile, StoredTile)):
        try:
            fits = meet(number, Typing(dtype, Strength.STRONG)).type is dtype
        except Diagnostic:
            fits = False
        if not fits:
            problem = f"is a number of type {number.type} on one path and a tile of {dtype} on another"
            return Unusable(problem, "Give both one dtype, with a cast or `.astype(...)`.")
    lengths = (set(each) for each in zip(*map(_fixed_lengths, values), strict=True))
    fixed = tuple(each.pop() if len(each) == 1 else None for each in lengths)
    return StoredTile(TileType(dtype, shape), first.rank, fixed, frozenset().union(*(tile.owners for tile in held)))


def allocate(name: str, shape: StoredTile) -> StoredTile:
    lengths = (Variable(f"{name}_{axis}", I32) for axis in ("rows", "columns"))
    return replace(shape, variables=(Variable(name, shape.type), *lengths))


def store(context: Context, storage: StoredTile, value: Any) -> None:
    elements, *lengths = storage.variables
    context.build.set(elements, tiles.filled(context, value, storage.type))
    for variable, length in zip(lengths, value.lengths if type(value) is Tile else (1, 1), strict=True):
        context.build.set(variable, length)


def fetch(context: Context, stored: StoredTile) -> Tile:
    build, (elements, *variables) = context.build, stored.variables
    rows, columns = (
        build.get(variable) if fixed is None else build.constant(I32, fixed)
        for variable, fixed in zip(variables, stored.fixed, strict=True)
    )
    for owner in stored.owners:
        if isinstance(owner, Memory):
            context.copied_slices.setdefault(owner, context.location)
    return Tile(build.get(elements), (rows, columns), stored.rank, stored.owners)


def require_unchanged(context: Context) -> None:
    """A variable holds a copy of a slice, which would not see a later write as NumPy's view does."""
    for write in instructions(context.build.block) if context.copied_slices else ():
        if write.op in WRITES and write.place in context.copied_slices:
            raise context.copied_slices[write.place].error(
                f"this may be a slice of `{write.place.name}` from an earlier branch or turn of a loop, "
                f"and the kernel writes `{write.place.name}`",
                "A slice is a view, which would change with the array. Add `.copy()` where the slice is taken.",
            )


def _owners(value: Any) -> Iterator[Any]:
    if type(value) in (Tile, StoredTile):
        yield from value.owners
    for part in value.fields if type(value) is Struct else value if type(value) is tuple else ():
        yield from _owners(part)


def updated_in_place(context: Context, name: str, old: Tile, new: Tile) -> Tile:
    """The result of `name += ...`, which NumPy writes into the old elements."""
    sharers = [f"the array `{owner.name}`" for owner in old.owners if isinstance(owner, Memory)] + [
        f"`{other}`"
        for frame in context.frames
        for other, value in frame.bindings.items()
        if (frame, other) != (context.frame, name) and not old.owners.isdisjoint(_owners(value))
    ]
    if sharers:
        raise Diagnostic(
            f"changing `{name}` in place may change {sharers[0]} too",
            f"For a new tile, write it out, as in `{name} = {name} + ...`. To write an array, assign to its slice.",
        )
    dtype = old.type.element
    if (new.type.element.is_float and not dtype.is_float) or (dtype.is_bool and not new.type.element.is_bool):
        raise Diagnostic(
            f"`{name}` holds {dtype}, and cannot take a result of {new.type.element} in place",
            "Convert it first with `.astype(...)`.",
        )
    return replace(new if new.type.element is dtype else tiles.converted(context, new, dtype), owners=old.owners)
