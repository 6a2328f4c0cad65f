"""Lays a bundle out: the header, the index, and then the code and the weights that the index points to."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Collection
from typing import TypeVar

from cubepy.deploy.format import contents as spec
from cubepy.deploy.format.contents import Buffer, Bytes, Code, Contents, Fault, Kernel, TensorSpec, Variant, aligned
from cubepy.runtime.replay.plan import Dispatch

T = TypeVar("T")


def encode(contents: Contents) -> list[Bytes]:
    """The file, in parts, so that the weights are not copied."""
    index_end = spec.HEADER.size + len(_Writer(contents, 0).index)  # its length does not depend on the offsets in it
    writer = _Writer(contents, index_end)
    parts = [bytes(writer.index), *writer.blobs]
    checksum = zlib.crc32(spec.HEADER.pack(b"", 0, 0, writer.end, index_end)[spec.CHECKED_FROM :])
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [spec.HEADER.pack(spec.MAGIC, spec.FORMAT, checksum, writer.end, index_end), *parts]


class _Writer:
    def __init__(self, contents: Contents, index_end: int) -> None:
        self.index, self.end = bytearray(), index_end
        self.blobs: list[Bytes] = []
        self.each(contents.notes.items(), self.note)
        self.each(contents.buffers, self.buffer)
        self.each(contents.kernels, self.kernel)
        self.each(contents.variants, self.variant)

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

    def blob(self, data: Bytes, alignment: int) -> None:
        start = aligned(self.end, alignment) if len(data) else 0
        self.index += struct.pack("<QI", start, len(data))
        if len(data):
            self.blobs += bytes(start - self.end), data
            self.end = start + len(data)

    def note(self, note: tuple[str, str]) -> None:
        self.text(note[0])
        self.text(note[1])

    def buffer(self, buffer: Buffer) -> None:
        self.words(buffer.size)
        self.blob(buffer.data, spec.ALIGNMENT)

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
        self.blob(code.deflated, 1)

    def variant(self, variant: Variant) -> None:
        self.words(variant.batch_size)
        self.each(list(zip(variant.inputs, variant.plan.inputs, strict=True)), self.tensor)
        self.each(list(zip(variant.outputs, variant.plan.outputs, strict=True)), self.tensor)
        self.each(variant.plan.dispatches, self.dispatch)

    def tensor(self, entry: tuple[TensorSpec, int]) -> None:
        (name, shape, dtype), buffer = entry
        self.text(name)
        self.words(spec.DTYPES.index(dtype), buffer)
        self.each(shape, self.words)

    def dispatch(self, dispatch: Dispatch[int]) -> None:
        self.words(dispatch.program, *dispatch.cubes, *dispatch.buffers, *dispatch.scalars)
