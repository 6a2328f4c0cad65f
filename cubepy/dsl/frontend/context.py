"""The state of one compilation, and of each function call within it."""

from __future__ import annotations

import abc
import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from cubepy.dsl.captures import Captures
from cubepy.dsl.frontend.values import Diagnostic, Strength, Unusable
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Builder, Value
from cubepy.dsl.ir.nodes import Geometry, TileGeometry
from cubepy.dsl.location import Location, is_library_file
from cubepy.dsl.signature import Checks
from cubepy.dsl.types import F32, ScalarType, Type

MAX_UNROLL = 4096
MAX_CALL_DEPTH = 32
MAX_EXPANDED_STATEMENTS = 20_000
MAX_EXPANDED_EXPRESSIONS = 250_000
MAX_NESTING = 40

UNSET = Unusable("is read before it is assigned", "Assign it first.")

F = TypeVar("F", bound=Callable[..., Any])

# What a call of each built-in or intrinsic compiles to: a function of the context and the arguments.
LOWERINGS: dict[Any, Callable[..., Any]] = {}


def lowers(*callees: Any) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(callees, lowering))
        return lowering

    return register


@dataclass(frozen=True)
class LocalType:
    """The type that a local has taken, and where."""

    type: Type
    strength: Strength
    from_literal: bool
    line: int


class Frame:
    """One inlined call. Bindings are journalled, so that a branch costs only what it changes."""

    def __init__(self, function: Function, names: dict[str, Any], caller: Location | None, helpers: list[Any]) -> None:
        self.function = function
        self.in_library = is_library_file(function._path)
        self.names = names
        self.caller = caller
        self.helpers = helpers  # those among its arguments
        self.bindings: dict[str, Any] = {}
        self.local_types: dict[str, LocalType] = {}
        self.generics: dict[Any, Any] = {}  # the dtype of each `TypeVar`
        self.comprehension: dict[str, Any] = {}
        self.loops: list[Any] = []  # (where `break` goes, where `continue` goes), innermost last
        self.returns: Any = None  # where `return` goes; None in the kernel itself
        self.returns_seen = 0
        self._journal: list[tuple[str, Any]] = []

    def binding(self, name: str) -> Any:
        return self.bindings.get(name, UNSET)

    def bind(self, name: str, value: Any) -> None:
        self._journal.append((name, self.binding(name)))
        self.bindings[name] = value

    def mark(self) -> int:
        return len(self._journal)

    def changes(self, mark: int) -> dict[str, Any]:
        return {name: self.bindings[name] for name, _ in self._journal[mark:]}

    def rollback(self, mark: int) -> None:
        while len(self._journal) > mark:
            name, earlier = self._journal.pop()
            self.bindings[name] = earlier


class Context(abc.ABC):
    has_position = True  # false in an elementwise function, which may be fused into any kernel
    plain_float: ScalarType = F32  # of literals and of floats made from integers, in the user's code

    def __init__(self, build: Builder, captures: Captures, geometry: Geometry, checks: Checks) -> None:
        self.build = build
        self.captures = captures
        self.geometry = geometry
        self.checked = checks is not Checks.NONE
        self.wraps = checks is Checks.PYTHON
        self.frames: list[Frame] = []
        self.reachable = True
        self.nesting = 0
        self.assigned_name = ""  # the target of the assignment being compiled, to name arrays
        # Tells apart the copies of a loop that unrolling and inlining make.
        self.path: tuple[Any, ...] = ()
        self.loop_shapes: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._statements = self._expressions = 0
        self.has_tiles = isinstance(geometry, TileGeometry)
        # What is known of integers, for the lengths and the alignment of slices.
        self.bindings_read: dict[Value, Any] = {}  # two reads of one binding are equal
        self.greatest: dict[Value, int] = {}  # of each length in a tile's shape
        self.counts: set[Value] = set()  # the items of ranges that rise from zero or more
        self.broadcast: dict[Value, frozenset[Value]] = {}  # the lengths of tiles that each length was broadcast from
        self.multiples: dict[int, int] = {}  # what divides each of the launch's scalars
        self.copied_slices: dict[Any, Location] = {}  # where a variable was read that holds a copy of each array

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def location(self) -> Location:
        assert self.build.location is not None
        return self.build.location

    def point_at(self, node: ast.AST) -> None:
        """Make it the place that errors and new instructions name."""
        frame = self.frames[-1]
        self.build.location = frame.function._locate(node, frame.caller)

    def charge_budget(self, statements: int = 1, expressions: int = 0) -> None:
        self._statements += statements
        self._expressions += expressions
        if self._statements > MAX_EXPANDED_STATEMENTS:
            raise _too_much(f"{MAX_EXPANDED_STATEMENTS:,} statements")
        if self._expressions > MAX_EXPANDED_EXPRESSIONS:
            raise _too_much(f"{MAX_EXPANDED_EXPRESSIONS:,} expressions")

    @abc.abstractmethod
    def evaluate(self, node: ast.expr) -> Any:
        """The value of an expression."""

    @abc.abstractmethod
    def execute(self, statements: list[ast.stmt]) -> None:
        """Compile statements, up to the first that cannot be reached."""

    @abc.abstractmethod
    def call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The result of calling a helper, built-in or type."""


def _too_much(limit: str) -> Diagnostic:
    return Diagnostic(
        f"unrolling and inlining make more than {limit}",
        "Use a plain `range` loop for the outer level, or call large helpers from fewer places.",
    )
