"""Branches and jumps: where paths meet, values that differ move into IR variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from cubepy.dsl.frontend import tile_variables
from cubepy.dsl.frontend.context import MAX_NESTING, UNSET, Context
from cubepy.dsl.frontend.promotion import any_of, choices_of, coerce, common_typing
from cubepy.dsl.frontend.tile_variables import StoredTile
from cubepy.dsl.frontend.values import (
    ArrayView,
    Choices,
    CountedItems,
    Diagnostic,
    Dynamic,
    FormatString,
    IteratorValue,
    Method,
    Slice,
    Strength,
    Struct,
    Tile,
    Unusable,
    describe,
    is_number,
    is_numeric,
    is_scalar,
)
from cubepy.dsl.ir import Block, Break, Instruction, Jump, Label, Op, Scope, Value, Variable
from cubepy.dsl.ir.opcodes import PURE
from cubepy.dsl.types import I32, ScalarType, Type

MAYBE_UNSET = Unusable("may be unset here", "Give it a value on every path, or before the `if` or loop.")

# Both arms of a conditional expression are computed and one is picked, if they are this short.
_SELECT_LIMIT = 12
_SPECULABLE = (PURE | {Op.GET}) - {Op.MATH, Op.POW, Op.FLOOR_DIV, Op.MOD}


@dataclass(frozen=True)
class Stored:
    """A value that lives in a variable. Without the variable, it describes one that will."""

    type: Type
    strength: Strength
    choices: Choices
    variable: Variable | None = field(default=None, compare=False)


_MAY_BE_STORED = frozenset({Stored, StoredTile, Struct, tuple})


@dataclass
class Edge:
    """A path arriving at a join: the block that ends it, and the bindings made along it."""

    block: Block
    changes: dict[str, Any]
    jump: Jump | None = None


def parts_of(value: Any) -> tuple[Any, ...] | None:
    return value.fields if type(value) is Struct else value if type(value) is tuple else None


def rebuild(like: Any, parts: list[Any]) -> Any:
    return Struct(like.cls, tuple(parts)) if type(like) is Struct else tuple(parts)


def fetch(context: Context, value: Any) -> Any:
    """A binding as a value: what is stored is read now."""
    if type(value) not in _MAY_BE_STORED:
        return value
    if type(value) is Stored:
        assert value.variable is not None
        context.bindings_read[read := context.build.get(value.variable)] = value
        return Dynamic(read, value.strength, value.choices)
    if type(value) is StoredTile:
        return tile_variables.fetch(context, value)
    parts = parts_of(value) or ()
    if _MAY_BE_STORED.isdisjoint(map(type, parts)):
        return value
    return rebuild(value, [fetch(context, part) for part in parts])


def unify(values: list[Any], keep_constants: bool = True) -> Any:
    """The shape that holds each of `values`: a constant they share, variables, or `Unusable`."""
    first = values[0]
    for value in values:
        if type(value) is Unusable:
            return MAYBE_UNSET if value is UNSET and any(v is not UNSET for v in values) else value
    if all(is_numeric(value) or type(value) is Stored for value in values):
        if keep_constants and all(is_number(v) and _same_number(v, first) for v in values):
            return first
        try:
            typing = common_typing(values)
        except Diagnostic as diagnostic:
            return Unusable(f"has a different type on each path: {diagnostic.problem}", diagnostic.advice)
        choices = any_of(values) if keep_constants else _settled(values)
        return Stored(*typing, choices if typing == (I32, Strength.LITERAL) else None)
    if all(is_scalar(v) or type(v) in (Tile, StoredTile) or _is_stored_scalar(v) for v in values):
        return tile_variables.unify(values)
    layouts = {(getattr(v, "cls", tuple), len(parts)) if (parts := parts_of(v)) is not None else None for v in values}
    if len(layouts) == 1 and None not in layouts:
        columns = zip(*(parts_of(value) or () for value in values), strict=True)
        parts = tuple(unify(list(column), keep_constants) for column in columns)
        return next((part for part in parts if type(part) is Unusable), rebuild(first, list(parts)))
    # These hold IR values that would be out of view after the join.
    transient = isinstance(first, CountedItems | IteratorValue | FormatString | Method | Slice)
    other = next((v for v in values if transient or type(v) is not type(first) or v != first), first)
    if other is first and not transient:
        return first
    return Unusable(f"is {_describe(first)} on one path and {_describe(other)} on another", _advice(first, other))


def _is_stored_scalar(value: Any) -> bool:
    return type(value) is Stored and isinstance(value.type, ScalarType)


def _settled(values: list[Any]) -> Choices:
    """The choices of a loop's variable: those that it starts with, unless the loop gives it others."""
    first = choices_of(values[0])
    others = [choices_of(value) for value in values if value != values[0]]
    return first if first is not None and all(each and each <= first for each in others) else None


def _advice(first: Any, other: Any) -> str:
    if type(first) is type(other) is ArrayView:
        return "An array cannot be chosen at run time. Call a helper in each branch, or launch once per step."
    if type(first) is type(other) is tuple:
        return "A tuple keeps its length. Collect the values in a `cb.local` array."
    return (
        "Only numbers, and tuples and structs of them, can depend on a run-time condition or loop. "
        "Move the code that uses it into the branches."
    )


def fits(shape: Any, storage: Any) -> bool:
    """Whether `storage`, which took part in `unify`, is already the `shape` that came out."""
    return type(storage) is Unusable or bool(shape == storage)


def _same_number(left: Any, right: Any) -> bool:
    return type(left) is type(right) and (repr(left) == repr(right) if type(left) is float else left == right)


def _describe(value: Any) -> str:
    if type(value) is StoredTile:
        return "a tile"
    return f"a run-time {value.type}" if type(value) is Stored else describe(value)


def allocate(name: str, shape: Any, values: list[Any]) -> Any:
    """Give `shape` its variables, reusing those in which `values` already live."""
    if type(shape) is Stored:
        reusable = (v.variable for v in values if type(v) is Stored and v.type == shape.type)
        return replace(shape, variable=next(reusable, None) or Variable(name.partition("#")[0], shape.type))
    if type(shape) is StoredTile:
        return tile_variables.allocate(name.partition("#")[0], shape)
    parts = parts_of(shape)
    if parts is None:
        return shape
    columns = zip(*(parts_of(value) or () for value in values), strict=True)
    return rebuild(shape, [allocate(name, p, list(c)) for p, c in zip(parts, columns, strict=True)])


def store_into(context: Context, storage: Any, value: Any) -> None:
    """Put `value` in the variables of `storage`."""
    if type(storage) is Stored:
        assert storage.variable is not None
        if type(value) is not Stored or value.variable is not storage.variable:
            context.build.set(storage.variable, coerce(context, fetch(context, value), storage.type))
    elif type(storage) is StoredTile:
        if value is not storage:
            tile_variables.store(context, storage, fetch(context, value))
    elif (parts := parts_of(storage)) is not None:
        for part, item in zip(parts, parts_of(value) or (), strict=True):
            store_into(context, part, item)


def gather(context: Context, name: str, edges: list[Edge], storage: Any = UNSET) -> Any:
    """Bring what `name` holds on each edge to one storage, made to fit unless it is given."""
    values = [edge.changes.get(name, context.frame.binding(name)) for edge in edges]
    if storage is UNSET:
        storage = allocate(name, unify(values), values)
    for edge, value in zip(edges, values, strict=True):
        with context.build.elsewhere(edge.block):
            store_into(context, storage, value)
    return storage


def close(edges: list[Edge]) -> None:
    for edge in edges:
        if edge.jump is not None:
            edge.block.append(edge.jump)


def join(context: Context, edges: list[Edge]) -> None:
    """Continue from where `edges` meet. The frame must be as it was where they parted."""
    for name in {name: None for edge in edges for name in edge.changes}:
        context.frame.bind(name, gather(context, name, edges))
    close(edges)
    context.reachable = bool(edges)


class Exit:
    """A place that jumps go to, and the edges that have so far."""

    def __init__(self, context: Context, label: Label | None = None, jump: Any = Break) -> None:
        self.label = label or Label()
        self.edges: list[Edge] = []
        self._context, self._jump, self._mark = context, jump, context.frame.mark()

    def take(self, changes: dict[str, Any] | None = None, falling: bool = False) -> None:
        """Go there now. Stores are added later, so the edge gets a scope of its own to hold them."""
        context, tail = self._context, Scope(Label(), [])
        context.build.block.append(tail)
        jump = None if falling else self._jump(self.label, context.build.location)
        self.edges.append(Edge(tail.body, context.frame.changes(self._mark) if changes is None else changes, jump))
        context.reachable = False


@contextmanager
def region(context: Context) -> Iterator[Exit]:
    """Code that jumps may leave early. It costs nothing unless one does so conditionally."""
    block, start, known = context.build.block, len(context.build.block), context.build.mark()
    end, mark = Exit(context), context.frame.mark()
    yield end
    if not end.edges:
        return
    last = block[-1]
    if len(end.edges) == 1 and isinstance(last, Scope) and last.body is end.edges[0].block:
        block.pop()
        for name, value in end.edges[0].changes.items():
            context.frame.bind(name, value)
        context.reachable = True
        return
    if context.reachable:
        end.take(falling=True)
    block[start:] = [Scope(end.label, block[start:])]
    context.build.forget(known)
    context.frame.rollback(mark)
    join(context, end.edges)


@contextmanager
def nested(context: Context, block: Block) -> Iterator[None]:
    """Compile into a block under run-time control, then put the bindings back."""
    if context.nesting >= MAX_NESTING:
        raise Diagnostic(
            f"branches and loops are nested more than {MAX_NESTING} deep",
            "Flatten them with `elif`, `and`, `continue` or an early `return`.",
        )
    frame, mark = context.frame, context.frame.mark()
    context.nesting += 1
    with context.build.inside(block):
        yield
    context.nesting -= 1
    frame.rollback(mark)


def _arm(context: Context, body: Callable[[], object]) -> tuple[Block, Edge | None]:
    block: Block = []
    mark, context.reachable = context.frame.mark(), True
    with nested(context, block):
        body()
        edge = Edge(block, context.frame.changes(mark)) if context.reachable else None
    return block, edge


def branch(
    context: Context, condition: bool | Value, then: Callable[[], object], otherwise: Callable[[], object]
) -> None:
    if isinstance(condition, bool):
        (then if condition else otherwise)()
        return
    (first, first_edge), (second, second_edge) = _arm(context, then), _arm(context, otherwise)
    context.build.branch(condition, first, second)
    join(context, [edge for edge in (first_edge, second_edge) if edge is not None])


def choose(context: Context, condition: bool | Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`, with the effects of the chosen side alone."""
    if isinstance(condition, bool):
        return (then if condition else otherwise)()
    frame, build = context.frame, context.build
    name = f"chosen#{context.nesting}"
    edges = [_arm(context, lambda side=side: frame.bind(name, side()))[1] for side in (then, otherwise)]  # type: ignore[misc]
    first, second = (edge for edge in edges if edge is not None)
    values = [first.changes.pop(name), second.changes.pop(name)]
    work = first.block + second.block
    is_cheap = len(work) <= _SELECT_LIMIT and all(type(s) is Instruction and s.op in _SPECULABLE for s in work)
    if is_cheap and not first.changes and not second.changes and all(map(is_scalar, values)):
        build.block += work
        dtype, strength = common_typing(values)
        if_true, if_false = (coerce(context, value, dtype) for value in values)
        return Dynamic(build.select(condition, if_true, if_false), strength, any_of(values))
    build.branch(condition, first.block, second.block)
    storage = gather(context, name, [Edge(e.block, {name: v}) for e, v in zip((first, second), values, strict=True)])
    join(context, [first, second])
    return fetch_chosen(context, storage)


def fetch_chosen(context: Context, storage: Any) -> Any:
    if type(storage) is Unusable:
        raise Diagnostic(f"this expression {storage.problem}", storage.advice)
    return fetch(context, storage)
