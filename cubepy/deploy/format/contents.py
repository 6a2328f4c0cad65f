"""What a bundle holds, and the numbers that the format fixes for ever."""

from __future__ import annotations

import enum
import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Self

from cubepy.deploy.format.source import Bytes, Data
from cubepy.dsl.types import BF16, BOOL, F16, F32, I8, I32, U8, U32, ScalarType
from cubepy.errors import BundleError
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression

MAGIC = b"\x89CUBE\r\n\x1a"  # which a transfer as text would change
FORMAT = 2
# The magic, the format, a CRC-32 of all that follows it, the size of the file, and where the index ends.
HEADER = struct.Struct("<8sIIQQ")
CHECKED_FROM = 16

ALIGNMENT = 256  # of buffers' sizes, and of their data in the file
FAULT_BUFFER = 0
CUT_LOOPS_WORD = 15  # of the fault buffer. No kernel writes it, or the word before it, until a player adds that.
MAX_BUFFER_BYTES = 1 << 31
MAX_CODE_BYTES = 1 << 26
MAX_SCALAR_BYTES = 128
MAX_BINDINGS = 32
MAX_RANK = 32
MAX_SIZE = (1 << 31) - 1  # of an axis, and of a step's cubes

# The file gives each of these by its position.
DTYPES = (BOOL, I8, U8, I32, U32, F16, BF16, F32)
FEATURES = ("f16", "planes")  # as a bit
LANGUAGES = ("spirv", "wgsl", "msl", "numpy")
RETURNS = ("array", "tuple", "dict")
FAULT_KINDS = ("bounds", "assert")
OVERFLOW = "overflow: "  # starts the message of an assertion that a number fits its dtype

# In a fault's message, each stands for the next word that the kernel reported.
PLACEHOLDERS = {"i32": "\x01", "u32": "\x02", "f32": "\x03", "bool": "\x04"}


class Kind(enum.IntEnum):
    SCRATCH = 0
    WEIGHT = 1
    STATE = 2
    RANDOM = 3  # two words of seed, and two that count the draws


class Buffer(NamedTuple):
    size: int
    kind: Kind = Kind.SCRATCH
    data: Data = b""  # what it starts with; zeros follow


class Code(NamedTuple):
    entry_point: str
    size: int
    deflated: Bytes

    @classmethod
    def of(cls, entry_point: str, code: bytes) -> Self:
        return cls(entry_point, len(code), zlib.compress(code, 9, -zlib.MAX_WBITS))

    def inflated(self) -> bytes:
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            code = stream.decompress(self.deflated, self.size + 1)
        except zlib.error:
            code = b""
        if len(code) != self.size or not stream.eof:
            raise BundleError("the bundle is malformed: a kernel's code does not inflate")
        return code


class Fault(NamedTuple):
    kind: str
    message: str


class Kernel(NamedTuple):
    name: str
    features: tuple[str, ...]
    units: int
    shared_bytes: int
    scalar_bytes: int
    written: tuple[bool, ...]  # for each binding
    faults: tuple[Fault, ...]
    codes: Mapping[str, Code]  # by language


class TensorSpec(NamedTuple):
    """An input or an output. `dtype` is cubepy's, and NumPy takes it too.

    An axis that varies is given as the name of its dim, or as a formula of dims.
    """

    name: str
    shape: tuple[int | str, ...]
    dtype: ScalarType

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Port(NamedTuple):
    name: str
    dtype: ScalarType
    buffer: int
    shape: tuple[int, ...]  # numbers of expressions


class Step(NamedTuple):
    kernel: int
    cubes: int  # the number of an expression, as `work` is
    work: int
    buffers: tuple[int, ...]
    scalars: bytes = b""


class Variant(NamedTuple):
    """One of an entry's plans, for the sizes that its inputs and its guards allow."""

    expressions: tuple[Expression, ...]
    guards: tuple[int, ...]  # numbers of expressions, as the size words are
    sizes_buffer: int
    size_words: tuple[int, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]


class Entry(NamedTuple):
    name: str  # empty in a bundle of one function
    returns: str
    dims: tuple[Dim, ...]
    variants: tuple[Variant, ...]


class Contents(NamedTuple):
    notes: Mapping[str, str]
    buffers: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    entries: tuple[Entry, ...]

    @property
    def memory(self) -> int:
        return sum(buffer.size for buffer in self.buffers)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BundleError(f"the bundle is malformed: {problem}")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment
