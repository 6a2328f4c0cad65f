"""A launch that is kept so that it can be run backward, and the backward kernels of its program."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.derivative import Backward, Gather, differentiate, gather
from cubepy.dsl.derivative.recomputation import is_buffer
from cubepy.dsl.ir import Module, instructions
from cubepy.dsl.ir.nodes import SHAPE_PARAMETER, TOTAL_PARAMETER
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.types import F64, I32
from cubepy.errors import GradientError
from cubepy.runtime.arrays import MAX_ELEMENTS, Dense
from cubepy.runtime.compiling import Specialisation
from cubepy.runtime.launch import transfers
from cubepy.runtime.profiling import metadata
from cubepy.runtime.program import Program
from cubepy.runtime.sizes.symbols import Size, always_equal, highest, lowest
from cubepy.runtime.stream import Stream

Positions = tuple[int, ...]  # among a launch's arrays

_SPREAD_ELEMENTS = 1 << 16  # that the copies of a small array's gradient hold in all, unless the launch is smaller
_MAX_PRIVATE_ELEMENTS = 1 << 27
# An undo log lets a unit overwrite its share of the array so many times, or have its share of so many entries.
_LOGGED_SWEEPS, _LOGGED_ENTRIES = 4, 1 << 18


class _BackwardKernel(Specialisation):
    def __init__(self, forward: Specialisation, module: Module, choice: tuple[Any, ...]) -> None:
        self.name, self.is_direct, self.geometry, self.source = module.name, forward.is_direct, module.geometry, module
        self._machine, self._described = forward._machine, (*forward._described, choice, module.geometry)


class Derivatives:
    """Those of one program. Its source is compiled now, while the names that it captures have their values."""

    def __init__(self, forward: Specialisation, arrays: int, scalars: int) -> None:
        self.forward, self._module, self._counts = forward, forward.source, (arrays, scalars)
        self._backwards: dict[tuple[Positions, Positions], Backward | str] = {}
        self._gathers: dict[tuple[int, Positions], Gather | None] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def backward(self, wanted: Positions, seeded: Positions) -> Backward:
        if (wanted, seeded) not in self._backwards:
            try:
                self._backwards[wanted, seeded] = differentiate(self._module, wanted, seeded, *self._counts)
            except GradientError as error:
                self._backwards[wanted, seeded] = str(error)
        if isinstance(found := self._backwards[wanted, seeded], str):
            raise GradientError(found)
        return found

    def gather(self, wanted: int, seeded: Positions, scalars: Sequence[Any]) -> Gather | None:
        """The kernel that gathers this array's gradient, if there is one and it suits a launch with these scalars."""
        if (key := (wanted, seeded)) not in self._gathers:
            found = None
            with contextlib.suppress(GradientError):  # which `backward` raises
                found = gather(self._module, wanted, seeded, *self._counts)
            self._gathers[key] = found
        if (found := self._gathers[key]) is None:
            return None
        # Variable sizes must be suitable over all their range, since the choice is made once.
        shape = scalars[SHAPE_PARAMETER : SHAPE_PARAMETER + len(found.shape)]
        fits = all(lowest(scalars[k] - length) >= 0 for k, length in zip(found.shape, shape, strict=True))
        return found if fits and always_equal(scalars[TOTAL_PARAMETER], math.prod(shape)) else None

    def kernel(self, wanted: Positions | int, seeded: Positions, variable: Positions = ()) -> Specialisation:
        """One array, not in a tuple, stands for its `gather`."""
        found = self._gathers[wanted, seeded] if isinstance(wanted, int) else self.backward(wanted, seeded)
        assert found is not None
        module = found.module
        geometry = dataclasses.replace(module.geometry, variable=variable)
        return _BackwardKernel(self.forward, dataclasses.replace(module, geometry=geometry, sites=[]), (wanted, seeded))

    def program(self, stream: Stream, wanted: Positions | int, seeded: Positions, scalars: Sequence[Any]) -> Program:
        choice = wanted, seeded, tuple(k for k, each in enumerate(scalars) if type(each) is Size)
        if choice not in self._programs:
            self._programs[choice] = stream.queue.program(self.kernel(*choice))
        return self._programs[choice]


class Launch(NamedTuple):
    derivatives: Derivatives
    stream: Stream
    scalars: list[Any]
    cubes: int

    @property
    def name(self) -> str:
        return self.derivatives.forward.name

    @property
    def _indices(self) -> int:
        """How many times the body may run."""
        geometry = self.derivatives.forward.geometry
        return highest(self.scalars[TOTAL_PARAMETER]) * (1 if geometry.rank else geometry.units)

    def copies(self, size: int, dtype: Any) -> int:
        """For a gradient that is spread. With no atomic sum in f64, each unit needs its own."""
        if dtype is not F64:
            return 1 << max(0, (min(self._indices, _SPREAD_ELEMENTS) // max(1, highest(size))).bit_length() - 1)
        if (each := 1 << (self._indices - 1).bit_length()) * highest(size) > _MAX_PRIVATE_ELEMENTS:
            raise GradientError(
                f"the units of kernel `{self.name}` may share elements of an f64 array, and f64 has no atomic sum. "
                "That has a gradient only in a smaller launch. Use f32, or give the gradient with @cb.custom_op."
            )
        return each

    def run_backward(
        self,
        wanted: Positions,
        seeded: Positions,
        sizes: Sequence[int],
        inputs: Mapping[int, Any],
        gradients: Mapping[int, Any],
        claims: Mapping[int, Any],
    ) -> None:
        """A gradient that is spread has its copies along a first axis."""
        backward, stream, count = self.derivatives.backward(wanted, seeded), self.stream, len(sizes)
        copies = [gradients[k].shape[0] if k in backward.spread and k in gradients else 1 for k in range(count)]
        shares = (n + _LOGGED_SWEEPS * -(-highest(sizes[k]) // self._indices) for k, n in backward.logs.items())
        capacity = max(_LOGGED_ENTRIES // self._indices, *shares) if backward.logs else 0
        words = backward.scratch_words + 2 * capacity * len(backward.logs)
        scalars = [*self.scalars, *sizes, *copies, capacity, words]
        if not (program := self.derivatives.program(stream, wanted, seeded, scalars)).shader.bindings:
            return
        operands: list[Any] = [*map(inputs.get, range(count)), *map(gradients.get, range(count)), None]
        if words * self._indices > MAX_ELEMENTS:
            raise GradientError(f"the backward pass of kernel `{self.name}` needs too much memory. Split the launch.")
        if 2 * count in program.arrays:
            operands[-1] = Dense.empty(stream, I32, (words * self._indices,))
        operands += map(claims.get, range(count))
        self._dispatch(program, operands, scalars, self.cubes)

    def run_gather(
        self,
        gather: Gather,
        wanted: int,
        seeded: Positions,
        sizes: Sequence[int],
        inputs: Mapping[int, Any],
        gradients: Mapping[int, Any],
    ) -> None:
        """It has a unit for each element, where the launch may have had fewer."""
        shape, arrays = [self.scalars[k] for k in gather.shape], range(len(sizes))
        total, end = math.prod(shape), SHAPE_PARAMETER + len(shape)
        scalars = [*self.scalars[:TOTAL_PARAMETER], total, *shape, *self.scalars[end:], *sizes]
        scalars += self.scalars[SHAPE_PARAMETER:end]
        program = self.derivatives.program(self.stream, wanted, seeded, scalars)
        operands = [*map(inputs.get, arrays), *map(gradients.get, arrays)]
        self._dispatch(program, operands, scalars, -(-total // program.shader.units))

    def _dispatch(self, program: Program, operands: list[Any], scalars: list[Any], cubes: int) -> None:
        stream = self.stream
        if stream is not stream.queue or metadata.are_wanted():
            scalars.append(metadata.for_launch(None, [operands[k] for k in program.arrays], stream is stream.queue))
        transfers.dispatch(program.shader.name, stream, program, operands, scalars, cubes)


def backward_kernel(forward: Specialisation, arrays: Sequence[Any], scalars: Sequence[Any]) -> Specialisation:
    """From all the floats that it writes, to the arrays that require a gradient or else to all of floats.

    It is one kernel, and so gathers only if one array is wanted.
    """
    floats = tuple(k for k, array in enumerate(arrays) if array.dtype.is_float)
    wanted = tuple(k for k in floats if getattr(arrays[k], "requires_grad", False)) or floats
    written = {i.place.argument for i in instructions(forward.source.body) if i.op in WRITES and is_buffer(i.place)}
    derivatives, seeded = Derivatives(forward, len(arrays), len(scalars)), tuple(k for k in floats if k in written)
    gathers = len(wanted) == 1 and derivatives.gather(wanted[0], seeded, scalars)
    return derivatives.kernel(wanted[0] if gathers else wanted, seeded)
