"""What a backward kernel takes after the launch's own arrays and scalars.

Its further arrays are a gradient for each array, scratch memory, and zeroed claims for each array. Its further scalars
are each array's size, the number of copies of each gradient, and the capacity of an undo log. A gather has neither
copies nor logs, and takes the shape of the forward launch in their place.
"""

from __future__ import annotations

from cubepy.dsl.ir import Builder, Memory, Op, Space, Value
from cubepy.dsl.ir.nodes import SHAPE_PARAMETER, Geometry
from cubepy.dsl.types import I32, U32, element_of, widened


class Arguments:
    def __init__(self, build: Builder, geometry: Geometry, arrays: int, scalars: int) -> None:
        self.build, self.geometry, self._arrays, self._scalars = build, geometry, arrays, scalars
        self.scratch = Memory("scratch", Space.BUFFER, I32, argument=2 * arrays)
        self.scratch_words = 0  # of each index of the launch, for checkpoints. Its undo logs take none of them.

    def gradient(self, array: Memory) -> Memory:
        dtype = widened(element_of(array.element))
        return Memory(f"d_{array.name}", Space.BUFFER, dtype, argument=self._arrays + array.argument)

    def claims(self, array: Memory) -> Memory:
        return Memory(f"{array.name}_claims", Space.BUFFER, I32, argument=2 * self._arrays + 1 + array.argument)

    def size(self, array: Memory) -> Value:
        return self._scalar(array.argument)

    def copies(self, array: Memory) -> Value:
        return self._scalar(self._arrays + array.argument)

    def launch_length(self, axis: int) -> Value:
        return self._scalar(self._arrays + axis)

    def capacity(self) -> Value:
        return self._scalar(2 * self._arrays)

    def _scalar(self, index: int) -> Value:
        return self.build.emit(Op.PARAMETER, I32, detail=self._scalars + index)

    def unit(self) -> Value:
        """The number of this unit, or in a `tiles` launch of this index of the grid."""
        build = self.build
        flat = build.emit(Op.POSITION, I32, detail="INDEX_0" if self.geometry.rank else "ABSOLUTE_POS")
        for k in range(1, self.geometry.rank):
            length = build.convert(build.emit(Op.PARAMETER, U32, detail=SHAPE_PARAMETER + k), I32)
            flat = build.add(build.mul(flat, length), build.emit(Op.POSITION, I32, detail=f"INDEX_{k}"))
        return flat

    def own_scratch(self) -> Value:
        """Where this index's part starts. The last scalar is the length of each."""
        return self.build.mul(self.unit(), self._scalar(2 * self._arrays + 1))
