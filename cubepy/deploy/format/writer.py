"""Lays a bundle out: the header, the index, and then the code and the weights that the index points to."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Collection
from typing import TypeVar

from cubepy.deploy.format import contents as spec
from cubepy.deploy.format.contents import Buffer, Code, Contents, Entry, Fault, Kernel, Port, Step, Variant, aligned
from cubepy.deploy.format.source import Bytes, Data, in_blocks
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression, Operation

T = TypeVar("T")


def encode(contents: Contents) -> list[Bytes]:
    """The file, in parts, so that the weights are not copied."""
    index_end = spec.HEADER.size + len(_Writer(contents, 0).index)  # its length does not depend on the offsets in it
    writer = _Writer(contents, index_end)
    parts = [bytes(writer.index), *in_blocks(writer.code_area.parts + writer.data_area.parts)]
    size = writer.data_area.end
    checksum = zlib.crc32(spec.HEADER.pack(b"", 0, 0, size, index_end)[spec.CHECKED_FROM :])
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [spec.HEADER.pack(spec.MAGIC, spec.FORMAT, checksum, size, index_end), *parts]


class _Area:
    def __init__(self, start: int, alignment: int) -> None:
        self.end, self._alignment = start, alignment
        self.parts: list[Data] = []

    def blob(self, data: Data) -> bytes:
        start = aligned(self.end, self._alignment) if len(data) else 0
        if len(data):
            self.parts += bytes(start - self.end), data
            self.end = start + len(data)
        return struct.pack("<QI", start, len(data))


class _Writer:
    def __init__(self, contents: Contents, index_end: int) -> None:
        code_bytes = sum(len(code.deflated) for kernel in contents.kernels for code in kernel.codes.values())
        self.code_area, self.data_area = _Area(index_end, 1), _Area(index_end + code_bytes, spec.ALIGNMENT)
        self.index = bytearray()
        self.each(contents.notes.items(), self.note)
        self.each(contents.buffers, self.buffer)
        self.each(contents.kernels, self.kernel)
        self.each(contents.entries, self.entry)

    def words(self, *values: int) -> None:
        self.index += struct.pack(f"<{len(values)}I", *values)

    def each(self, items: Collection[T], write: Callable[[T], None]) -> None:
        self.words(len(items))
        for item in items:
            write(item)

    def text(self, text: str) -> None:
        encoded = text.encode()
        self.words(len(encoded))
        self.index += encoded.ljust(aligned(len(encoded) + 1, 4), b"\0")

    def note(self, note: tuple[str, str]) -> None:
        self.text(note[0])
        self.text(note[1])

    def buffer(self, buffer: Buffer) -> None:
        self.words(buffer.size, buffer.kind)
        self.index += self.data_area.blob(buffer.data)

    def kernel(self, kernel: Kernel) -> None:
        self.text(kernel.name)
        features = sum(1 << spec.FEATURES.index(feature) for feature in kernel.features)
        self.words(features, kernel.units, kernel.shared_bytes, kernel.scalar_bytes)
        self.each(kernel.written, self.words)
        self.each(kernel.faults, self.fault)
        self.each(kernel.codes.items(), self.code)

    def fault(self, fault: Fault) -> None:
        self.words(spec.FAULT_KINDS.index(fault.kind))
        self.text(fault.message)

    def code(self, entry: tuple[str, Code]) -> None:
        language, code = entry
        self.words(spec.LANGUAGES.index(language))
        self.text(code.entry_point)
        self.words(code.size)
        self.index += self.code_area.blob(code.deflated)

    def entry(self, entry: Entry) -> None:
        self.text(entry.name)
        self.words(spec.RETURNS.index(entry.returns))
        self.each(entry.dims, self.dim)
        self.each(entry.variants, self.variant)

    def dim(self, dim: Dim) -> None:
        self.text(dim.name)
        self.words(dim.min, dim.max, dim.multiple_of)

    def variant(self, variant: Variant) -> None:
        self.each(variant.expressions, self.expression)
        self.each(variant.guards, self.words)
        self.words(variant.sizes_buffer)
        self.each(variant.size_words, self.words)
        self.each(variant.inputs, self.port)
        self.each(variant.outputs, self.port)
        self.each(variant.steps, self.step)

    def expression(self, expression: Expression) -> None:
        if expression.operation == Operation.CONSTANT:
            self.index += struct.pack("<Iq", expression.operation, expression.left)
        else:
            self.words(*expression)

    def port(self, port: Port) -> None:
        self.text(port.name)
        self.words(spec.DTYPES.index(port.dtype), port.buffer)
        self.each(port.shape, self.words)

    def step(self, step: Step) -> None:
        self.words(step.kernel, step.cubes, step.work, *step.buffers)
        self.index += step.scalars
