"""Lays a bundle out: the header, the index, and then the code and the weights that the index points to."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Collection
from typing import TypeVar

from cubepy.deploy.format import contents as spec
from cubepy.deploy.format.contents import Buffer, Bytes, Code, Contents, Fault, Kernel, Plan, Port, Step, aligned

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
        self.each(contents.plans, self.plan)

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

    def plan(self, plan: Plan) -> None:
        self.words(plan.batch_size)
        self.each(plan.inputs, self.port)
        self.each(plan.outputs, self.port)
        self.each(plan.steps, self.step)

    def port(self, port: Port) -> None:
        self.text(port.name)
        self.words(spec.DTYPES.index(port.dtype), port.buffer)
        self.each(port.shape, self.words)

    def step(self, step: Step) -> None:
        self.words(step.kernel, step.columns, step.rows, *step.buffers)
        self.index += step.scalars
