"""Reads a bundle, and refuses one that breaks any rule of the format."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from cubepy.deploy.format import contents as spec
from cubepy.deploy.format.contents import Buffer, Bytes, Code, Contents, Fault, Kernel, TensorSpec, Variant, aligned
from cubepy.errors import BundleError
from cubepy.runtime.replay.plan import Dispatch, Plan

T = TypeVar("T")


def decode(data: Bytes) -> Contents:
    """The result's weights and code are views of `data`."""
    file = memoryview(data)
    require_magic(file)
    if len(file) < spec.HEADER.size:
        raise BundleError(f"the bundle is truncated: it has {len(file)} bytes, which is less than a header")
    _, version, checksum, size, index_end = spec.HEADER.unpack_from(file)
    if version > spec.FORMAT:
        raise BundleError(f"the bundle has format {version}, which is newer than {spec.FORMAT}. Upgrade cubepy.")
    if len(file) < size:
        raise BundleError(f"the bundle is truncated: it has {len(file):,} of its {size:,} bytes")
    if len(file) > size:
        raise BundleError(f"the bundle was altered: it has {len(file):,} bytes, and should have {size:,}")
    if zlib.crc32(file[spec.CHECKED_FROM :]) != checksum:
        raise BundleError("the bundle was altered or damaged: its checksum does not match")
    _require(version > 0 and spec.HEADER.size <= index_end <= size, "its header is wrong")
    return _Reader(file, index_end).contents()


def require_magic(start: Bytes) -> None:
    if not spec.MAGIC.startswith(start[: len(spec.MAGIC)]):
        raise BundleError("this is not a cubepy bundle. Make one with `cubepy export`.")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise BundleError(f"the bundle is malformed: {problem}")


def _signature(variant: Variant) -> tuple[object, ...]:
    return tuple(tuple((x.name, x.dtype) for x in specs) for specs in (variant.inputs, variant.outputs))


class _Reader:
    def __init__(self, file: memoryview, index_end: int) -> None:
        self.file, self.at, self.index_end = file, spec.HEADER.size, index_end

    def contents(self) -> Contents:
        notes = dict(self.each(lambda: (self.text(), self.text())))
        self.buffers = self.each(self.buffer)
        _require(self.buffers and not len(self.buffers[spec.FAULT_BUFFER].data), "it has no buffer for faults")
        self.sizes = [buffer.size for buffer in self.buffers]
        self.kernels = self.each(self.kernel)
        variants = self.each(self.variant)
        _require(variants, "it has no plan")
        _require(len(set(map(_signature, variants))) == 1, "its plans' inputs or outputs differ")
        _require(self.at == self.index_end, "its index is too long")
        return Contents(notes, self.buffers, self.kernels, variants)

    def take(self, size: int) -> memoryview:
        _require(size <= self.index_end - self.at, "its index ends early")
        self.at += size
        return self.file[self.at - size : self.at]

    def word(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def within(self, lowest: int, highest: int, what: str) -> int:
        word = self.word()
        _require(lowest <= word <= highest, f"{what} is out of range")
        return word

    def choice(self, choices: Sequence[T], what: str) -> T:
        return choices[self.within(0, len(choices) - 1, what)]

    def each(self, read: Callable[[], T]) -> tuple[T, ...]:
        return tuple(read() for _ in range(self.word()))

    def text(self) -> str:
        length = self.word()
        padded = bytes(self.take(aligned(length + 1, 4)))
        _require(padded.find(0) == length, "a text is not terminated")
        return padded[:length].decode(errors="replace")

    def blob(self, alignment: int) -> memoryview:
        start, size = struct.unpack("<QI", self.take(12))
        _require(start % alignment == 0 and start + size <= len(self.file), "data lies outside the file")
        return self.file[start : start + size]

    def buffer(self) -> Buffer:
        size, data = self.within(1, spec.MAX_BUFFER_BYTES, "a buffer's size"), self.blob(spec.ALIGNMENT)
        _require(size % spec.ALIGNMENT == 0 and len(data) % 4 == 0 and len(data) <= size, "a buffer's size is wrong")
        return Buffer(size, data)

    def kernel(self) -> Kernel:
        name, bits = self.text(), self.word()
        if bits >> len(spec.FEATURES):
            raise BundleError(f"kernel `{name}` needs a feature that is newer than this release. Upgrade cubepy.")
        features = tuple(feature for k, feature in enumerate(spec.FEATURES) if bits >> k & 1)
        units, shared_bytes = self.word(), self.word()
        scalar_bytes = self.within(0, spec.MAX_SCALAR_BYTES, "the size of a kernel's scalars")
        written = self.each(lambda: self.choice((False, True), "a binding's access"))
        _require(
            units and scalar_bytes % 4 == 0 and 0 < len(written) <= spec.MAX_BINDINGS, "a kernel's layout is wrong"
        )
        faults = self.each(lambda: Fault(self.choice(spec.FAULT_KINDS, "a fault's kind"), self.text()))
        codes = {spec.LANGUAGES[k]: code for k, code in self.each(self.code) if k < len(spec.LANGUAGES)}
        return Kernel(name, features, units, shared_bytes, scalar_bytes, written, faults, codes)

    def code(self) -> tuple[int, Code]:
        return self.word(), Code(self.text(), self.within(1, spec.MAX_CODE_BYTES, "a code's size"), self.blob(1))

    def variant(self) -> Variant:
        batch_size, (inputs, given) = self.word(), self.tensors()
        _require(spec.FAULT_BUFFER not in given and all(map(self.is_scratch, given)), "an input's buffer is taken")
        outputs, made = self.tensors()
        plan = Plan(self.sizes, list(self.each(self.dispatch)), given, made)
        return Variant(batch_size, inputs, outputs, plan)

    def is_scratch(self, buffer: int) -> bool:
        return not len(self.buffers[buffer].data)

    def buffer_number(self) -> int:
        return self.within(0, len(self.buffers) - 1, "a buffer's number")

    def tensors(self) -> tuple[tuple[TensorSpec, ...], tuple[int, ...]]:
        pairs = self.each(self.tensor)
        return tuple(tensor for tensor, _ in pairs), tuple(buffer for _, buffer in pairs)

    def tensor(self) -> tuple[TensorSpec, int]:
        name, dtype, buffer = self.text(), self.choice(spec.DTYPES, "a dtype"), self.buffer_number()
        tensor = TensorSpec(name, tuple(self.word() for _ in range(self.within(0, spec.MAX_RANK, "a rank"))), dtype)
        _require(spec.size_of(tensor) <= self.sizes[buffer], "a tensor is larger than its buffer")
        return tensor, buffer

    def dispatch(self) -> Dispatch[int]:
        number = self.within(0, len(self.kernels) - 1, "a kernel's number")
        columns, rows = (self.within(1, spec.MAX_CUBES_PER_AXIS, "a step's grid") for _ in range(2))
        kernel = self.kernels[number]
        buffers = tuple(self.buffer_number() for _ in kernel.written)
        for buffer, is_written in zip(buffers, kernel.written, strict=True):
            is_own = self.is_scratch(buffer) and buffers.count(buffer) == 1
            _require(is_own or not is_written, "a step writes a weight, or a buffer that it binds twice")
        return Dispatch(number, buffers, [self.word() for _ in range(kernel.scalar_bytes // 4)], (columns, rows))
