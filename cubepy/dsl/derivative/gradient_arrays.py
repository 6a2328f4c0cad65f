"""The gradients of arrays. A load adds to its element's gradient, and a store takes that and leaves zero."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from cubepy.dsl.derivative import addresses
from cubepy.dsl.derivative.arguments import Arguments
from cubepy.dsl.derivative.gradient_path import GradientPath, atomic_of, refuse
from cubepy.dsl.derivative.recomputation import is_buffer
from cubepy.dsl.ir import Block, Instruction, Loop, Memory, Op, Space, Value, Variable, instructions, walk
from cubepy.dsl.ir.opcodes import TILE_OPS, WRITES
from cubepy.dsl.types import F32, U32, element_of, lanes_of, widened


class GradientArrays:
    def __init__(
        self,
        arguments: Arguments,
        body: Block,
        path: GradientPath,
        wanted: Collection[int],
        value: Callable[..., Value],
    ) -> None:
        self.arguments, self.build, self.value = arguments, arguments.build, value
        self.accesses: dict[Memory, list[Instruction]] = defaultdict(list)
        for access in path.used:
            if isinstance(access.place, Memory) and access in path.reversed:
                self.accesses[access.place].append(access)
        repeated = {i for loop in walk(body) if isinstance(loop, Loop) for i in instructions(loop.body)}
        written = {i.place for i in path.used if i.op in WRITES}
        self.gradients: dict[Memory, Memory] = {}
        self.private: set[Memory] = set()
        self.spread: set[Memory] = set()  # whose sums go to one of several copies, so that few units meet in each
        self.final: set[Memory] = set()  # whose gradient nothing needs once a store has taken it
        self.claims: dict[Memory, Memory] = {}  # in f64, which has no exchange: whether each gradient was taken
        for array, its in self.accesses.items():
            if not is_buffer(array):
                length = array.length * lanes_of(array.element)
                self.gradients[array] = Memory(
                    f"d_{array.name}", Space.LOCAL, widened(element_of(array.element)), length
                )
                self.private.add(array)
                continue
            self.gradients[array] = arguments.gradient(array)
            reads, has_tiles = [i for i in its if i.op not in WRITES], any(i.op in TILE_OPS for i in its)
            if addresses.are_private(its, arguments.geometry):
                self.private.add(array)
            elif array not in written and not has_tiles:
                self.spread.add(array)
            elif self.gradients[array].element is not F32:
                for access in (*reads, *(i for i in its if i.op in TILE_OPS)):
                    refuse(access, "units may share this element, and f64 has no atomics", "Use f32.")
                self.claims[array] = arguments.claims(array)
            is_written_once = not reads and repeated.isdisjoint(its) and addresses.are_distinct(its)
            if is_written_once and array.argument not in wanted and array in self.private:
                self.final.add(array)

    def _elements(self, access: Instruction) -> list[tuple[Value, Value]]:
        return addresses.elements(self.build, access, self.value, lambda: self.arguments.size(access.place))

    def must_clear(self, write: Instruction) -> bool:
        return atomic_of(write) is None and write.place not in self.final

    def add(self, load: Instruction, grads: Sequence[Value | None]) -> None:
        build, array, gradient = self.build, load.place, self.gradients[load.place]
        for (position, fits), grad in zip(self._elements(load), grads, strict=True):
            if grad is None:
                continue
            if array in self.spread:
                unit, copies = (build.convert(x, U32) for x in (self.arguments.unit(), self.arguments.copies(array)))
                copy = build.convert(build.apply(Op.AND, unit, build.sub(copies, 1)), position.type)
                position = build.add(position, build.mul(copy, self.arguments.size(array)))
            # In f64, each unit has a copy of its own.
            if array in self.private or gradient.element is not F32:
                with build.when(fits):
                    build.store(gradient, position, build.add(build.load(gradient, position), grad))
            else:
                with build.when(build.all_of([fits, build.apply(Op.NE, grad, 0)])):
                    build.atomic("add", gradient, position, grad)

    def _claim(self, array: Memory, position: Value) -> Value:
        """Whether this is the first store to ask for the element's gradient."""
        if array not in self.claims:
            return self.build.all_of([])
        return self.build.apply(Op.EQ, self.build.atomic("exchange", self.claims[array], position, 1), 0)

    def take(self, write: Instruction) -> list[Value]:
        build, gradient, taken = self.build, self.gradients[write.place], []
        for position, fits in self._elements(write):
            grad = Variable("grad", gradient.element)
            build.set(grad, 0)
            with build.when(fits):
                # Where several units stored the same value, one of them gets its gradient.
                if self.must_clear(write) and write.place not in self.private and gradient.element is F32:
                    build.set(grad, build.atomic("exchange", gradient, position, 0))
                else:
                    with build.when(self._claim(write.place, position)):
                        build.set(grad, build.load(gradient, position))
                        if self.must_clear(write):
                            build.store(gradient, position, build.zero(gradient.element))
            taken.append(build.get(grad))
        return taken
