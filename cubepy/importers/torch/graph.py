"""An ATen graph in a form that needs nothing of PyTorch to run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.dsl.types import HostArray, ScalarType
from cubepy.tensors import Tensor


class Kind(enum.Enum):
    """What is done to an op's tensors before it sees them."""

    MOVES = enum.auto()  # nothing, since it only selects or rearranges elements
    ELEMENTWISE = enum.auto()  # they get the dtype in which PyTorch computes it
    COMPUTES = enum.auto()  # halves become f32
    PRODUCT = enum.auto()  # in a model of halves, those that it multiplies are rounded


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    kind: Kind = Kind.COMPUTES
    keywords: frozenset[str] | None = None  # those that it takes, or None for all of the schema's
    is_view: bool = False  # whether it gives all the elements that it is given
    operands: tuple[int, ...] = ()  # of a product: the arguments that it multiplies
    conditions: int = 0  # of an elementwise op: how many of its first arguments are not promoted
    wraps: bool = False  # whether its integer result may be larger than its operands
    prepare: Callable[[Any], dict[str, Any]] | None = None  # further keywords, from the fx node


class Slot(NamedTuple):
    """Among a step's arguments, a value that is known only when the program runs."""

    number: int


class Constant(NamedTuple):
    """A tensor that is a part of the program, and no weight."""

    values: HostArray
    dtype: ScalarType


class Check(NamedTuple):
    """What an op gives to have the program's outputs raise unless a tensor of one bool is true."""

    holds: Tensor
    problem: str


def slots_in(argument: Any) -> Iterator[int]:
    if isinstance(argument, Slot):
        yield argument.number
    elif type(argument) in (list, tuple):
        for item in argument:
            yield from slots_in(item)


@dataclass
class Step:
    op: Op
    args: list[Any]
    keywords: dict[str, Any]
    slot: int
    name: str  # the op's
    user: str  # the module that it is from, for errors
    dtype: ScalarType | None = None  # PyTorch's, of its result if that is a tensor
    first_dtype: ScalarType | None = None  # the same, or that of the first of several results
    promoted: ScalarType | None = None  # of an elementwise op: PyTorch's common dtype of its operands
    is_detached: bool = False  # whether it ran under `torch.no_grad()`
    has_no_gradient: bool = False  # whether that block wrote a tensor, whose gradient PyTorch would keep
    is_rounded: bool = False  # whether in a model of halves its result need not be wider
    last_reads: list[int] = field(default_factory=list)

    def reads(self) -> list[int]:
        return list(slots_in([*self.args, *self.keywords.values()]))


@dataclass
class Program:
    inputs: list[int]
    steps: list[Step]
    outputs: list[Any]  # slots, or Python values
