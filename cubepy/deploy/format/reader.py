"""Reads a bundle, and refuses one that breaks any rule of the format."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from typing import TypeVar

from cubepy.deploy.format import contents as spec
from cubepy.deploy.format.contents import (
    Buffer,
    Code,
    Contents,
    Entry,
    Fault,
    Kernel,
    Kind,
    Port,
    Step,
    Variant,
    aligned,
    require,
)
from cubepy.deploy.format.sizing import values_of
from cubepy.deploy.format.source import Bytes, Checked, Region, Source
from cubepy.errors import ArgumentError, BundleError
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression, Operation
from cubepy.runtime.sizes.table import Table

T = TypeVar("T")

_KINDS, _OPERATIONS = tuple(Kind), tuple(Operation)


def decode(source: Source) -> Contents:
    """The result's weights stay in `source` until they are needed."""
    length, header = source.size, source.read(0, spec.HEADER.size)
    require_magic(header)
    if len(header) < spec.HEADER.size:
        raise BundleError(f"the bundle is truncated: it has {len(header)} bytes, which is less than a header")
    _, version, checksum, size, index_end = spec.HEADER.unpack(header)
    if version > spec.FORMAT:
        raise BundleError(f"the bundle has format {version}, which is newer than {spec.FORMAT}. Upgrade cubepy.")
    if length < size:
        raise BundleError(f"the bundle is truncated: it has {length:,} of its {size:,} bytes")
    if length > size:
        raise BundleError(f"the bundle was altered: it has {length:,} bytes, and should have {size:,}")
    if (file := Checked(source, spec.CHECKED_FROM)).checksum != checksum:
        raise BundleError("the bundle was altered or damaged: its checksum does not match")
    require(version > 0 and spec.HEADER.size <= index_end <= size, "its header is wrong")
    return (_Format1Reader if version == 1 else _Reader)(file, size, index_end).contents()


def require_magic(start: Bytes) -> None:
    if not spec.MAGIC.startswith(start[: len(spec.MAGIC)]):
        raise BundleError("this is not a cubepy bundle. Make one with `cubepy export`.")


def _signature(variant: Variant) -> tuple[object, ...]:
    inputs = tuple((x.name, x.dtype, len(x.shape)) for x in variant.inputs)
    return inputs, tuple((x.name, x.dtype) for x in variant.outputs)


class _Reader:
    def __init__(self, file: Checked, size: int, index_end: int) -> None:
        self.file, self.size, self.index_end = file, size, index_end
        self.index, self.at = file.read(0, index_end), spec.HEADER.size
        self.code_spans: list[tuple[int, int]] = []
        self.data_spans: list[tuple[int, int]] = []

    def contents(self) -> Contents:
        notes = dict(self.each(lambda: (self.text(), self.text())))
        self.buffers = self.each(self.buffer)
        require(self.buffers and self.is_scratch(spec.FAULT_BUFFER), "it has no buffer for faults")
        require(sum(each.kind == Kind.RANDOM for each in self.buffers) <= 1, "it has two random states")
        self.kernels = self.each(self.kernel)
        entries = self.entries(notes)
        require(self.at == self.index_end, "its index is too long")
        return Contents(notes, self.buffers, self.kernels, entries)

    def take(self, size: int) -> bytes:
        require(size <= self.index_end - self.at, "its index ends early")
        self.at += size
        return self.index[self.at - size : self.at]

    def word(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def within(self, lowest: int, highest: int, what: str) -> int:
        word = self.word()
        require(lowest <= word <= highest, f"{what} is out of range")
        return word

    def choice(self, choices: Sequence[T], what: str) -> T:
        return choices[self.within(0, len(choices) - 1, what)]

    def each(self, read: Callable[[], T]) -> tuple[T, ...]:
        return tuple(read() for _ in range(self.word()))

    def text(self) -> str:
        length = self.word()
        padded = self.take(aligned(length + 1, 4))
        require(padded.find(0) == length, "a text is not terminated")
        return padded[:length].decode(errors="replace")

    def blob(self, alignment: int, spans: list[tuple[int, int]]) -> Region:
        start, size = struct.unpack("<QI", self.take(12))
        require(start % alignment == 0 and start + size <= self.size, "data lies outside the file")
        spans += [(start, start + size)] * bool(size)
        return Region(self.file.read, start, size)

    def buffer_size(self) -> int:
        return self.within(1, spec.MAX_BUFFER_BYTES, "a buffer's size")

    def data(self, size: int) -> Region:
        data = self.blob(spec.ALIGNMENT, self.data_spans)
        require(size % spec.ALIGNMENT == 0 and len(data) % 4 == 0 and len(data) <= size, "a buffer's size is wrong")
        return data

    def buffer(self) -> Buffer:
        buffer = Buffer(size := self.buffer_size(), self.choice(_KINDS, "a buffer's kind"), self.data(size))
        require(buffer.kind != Kind.SCRATCH or not len(buffer.data), "a scratch buffer has data")
        return buffer

    def kernel(self) -> Kernel:
        name, bits = self.text(), self.word()
        if bits >> len(spec.FEATURES):
            raise BundleError(f"kernel `{name}` needs a feature that is newer than this release. Upgrade cubepy.")
        features = tuple(feature for k, feature in enumerate(spec.FEATURES) if bits >> k & 1)
        units, shared_bytes = self.word(), self.word()
        scalar_bytes = self.within(0, spec.MAX_SCALAR_BYTES, "the size of a kernel's scalars")
        written = self.each(lambda: self.choice((False, True), "a binding's access"))
        require(units and scalar_bytes % 4 == 0 and 0 < len(written) <= spec.MAX_BINDINGS, "a kernel's layout is wrong")
        faults = self.each(lambda: Fault(self.choice(spec.FAULT_KINDS, "a fault's kind"), self.text()))
        codes = {spec.LANGUAGES[k]: code for k, code in self.each(self.code) if k < len(spec.LANGUAGES)}
        return Kernel(name, features, units, shared_bytes, scalar_bytes, written, faults, codes)

    def code(self) -> tuple[int, Code]:
        language, entry_point, size = self.word(), self.text(), self.within(1, spec.MAX_CODE_BYTES, "a code's size")
        return language, Code(entry_point, size, self.blob(1, self.code_spans)[:])

    def entries(self, notes: dict[str, str]) -> tuple[Entry, ...]:
        end = max([self.index_end, *(end for _, end in self.code_spans)])
        for start, next_end in self.data_spans:
            require(start >= end, "its data is out of order")
            end = next_end
        entries = self.each(self.entry)
        require(entries, "it has no entry")
        require(len({entry.name for entry in entries}) == len(entries), "two entries have the same name")
        return entries

    def entry(self) -> Entry:
        name, returns, self.dims = self.text(), self.choice(spec.RETURNS, "what an entry returns"), self.each(self.dim)
        return Entry(name, returns, self.dims, self.variants())

    def dim(self) -> Dim:
        try:
            return Dim(self.text(), min=self.word(), max=self.word(), multiple_of=self.word())
        except ArgumentError:
            raise BundleError("the bundle is malformed: a dim's bounds are wrong") from None

    def variants(self) -> tuple[Variant, ...]:
        variants = self.each(self.variant)
        require(variants, "it has no plan")
        require(len(set(map(_signature, variants))) == 1, "its plans' inputs or outputs differ")
        for variant in variants:
            require(all(self.is_own(port.buffer) for port in variant.inputs), "an input's buffer is taken")
            axes = [variant.expressions[axis] for port in variant.inputs for axis in port.shape]
            require(
                all(axis.operation <= Operation.DIM for axis in axes), "an input's axis is neither a constant nor a dim"
            )
            bound = {axis.left for axis in axes if axis.operation == Operation.DIM}
            require(len(bound) == len(self.dims), "a dim is the axis of no input")
            if not self.dims:
                values_of(variant, (), self.buffers)
        return variants

    def variant(self) -> Variant:
        self.count = 0
        expressions, guards = self.each(self.expression), self.each(self.number)
        buffer, words = self.buffer_number(), self.each(self.number)
        is_roomy = self.is_own(buffer) and 4 * len(words) <= self.buffers[buffer].size
        require(is_roomy or not words, "a plan's sizes buffer is wrong")
        inputs, outputs = self.each(self.port), self.each(self.port)
        return Variant(expressions, guards, buffer, words, inputs, outputs, self.each(self.step))

    def expression(self) -> Expression:
        operation = self.choice(_OPERATIONS, "an operation")
        if operation == Operation.CONSTANT:
            operands = struct.unpack("<q", self.take(8))
        else:
            left = self.within(0, len(self.dims) - 1, "a dim's number") if operation == Operation.DIM else self.number()
            is_binary = Operation.DIM < operation < Operation.BIT_LENGTH
            operands = left, self.number() if is_binary else self.within(0, 0, "an expression's number")
        self.count += 1
        return Expression(operation, *operands)

    def number(self) -> int:
        return self.within(0, self.count - 1, "an expression's number")

    def is_scratch(self, buffer: int) -> bool:
        return self.buffers[buffer].kind == Kind.SCRATCH

    def is_own(self, buffer: int) -> bool:
        """Whether the player may fill it."""
        return buffer != spec.FAULT_BUFFER and self.is_scratch(buffer)

    def buffer_number(self) -> int:
        return self.within(0, len(self.buffers) - 1, "a buffer's number")

    def port(self) -> Port:
        name, dtype, buffer = self.text(), self.choice(spec.DTYPES, "a dtype"), self.buffer_number()
        return Port(name, dtype, buffer, tuple(self.number() for _ in range(self.within(0, spec.MAX_RANK, "a rank"))))

    def cubes_and_work(self) -> tuple[int, int]:
        return self.number(), self.number()

    def step(self) -> Step:
        number, (cubes, work) = self.within(0, len(self.kernels) - 1, "a kernel's number"), self.cubes_and_work()
        kernel = self.kernels[number]
        buffers = tuple(self.buffer_number() for _ in kernel.written)
        for buffer, is_written in zip(buffers, kernel.written, strict=True):
            may_write = self.buffers[buffer].kind != Kind.WEIGHT and buffers.count(buffer) == 1
            require(may_write or not is_written, "a step writes a weight, or a buffer that it binds twice")
        return Step(number, cubes, work, buffers, self.take(kernel.scalar_bytes))


class _Format1Reader(_Reader):
    """It has one entry, and numbers in the place of expressions. Two notes hold what are now fields."""

    def buffer(self) -> Buffer:
        data = self.data(size := self.buffer_size())
        return Buffer(size, Kind.WEIGHT if len(data) else Kind.SCRATCH, data)

    def entries(self, notes: dict[str, str]) -> tuple[Entry, ...]:
        self.dims, self.work = (), map(int, re.findall("[0-9]{1,18}", notes.pop("cubepy.work", "")))
        returns = notes.pop("cubepy.returns", "dict")
        return (Entry("", returns if returns in spec.RETURNS else "tuple", (), self.variants()),)

    def variant(self) -> Variant:
        self.table, _batch_size = Table(), self.word()
        inputs, outputs, steps = self.each(self.port), self.each(self.port), self.each(self.step)
        return Variant(self.table.expressions, (), 0, (), inputs, outputs, steps)

    def number(self) -> int:
        return self.table.number(self.word())

    def cubes_and_work(self) -> tuple[int, int]:
        columns, rows = (self.within(1, 65_535, "a step's grid") for _ in range(2))
        return self.table.number(columns * rows), self.table.number(next(self.work, 0))
