"""A kernel compiled for one device and one set of argument types."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubepy.backends.shader import Binding, Shader
from cubepy.dsl.ir.nodes import REPORT_ARGUMENT, SIZES_ARGUMENT, SPILL_ARGUMENT, Site

_FORMATS = {"i32": "i", "u32": "I", "f32": "f", "i64": "q", "u64": "Q", "f64": "d"}


class Sender(NamedTuple):
    """What is needed to read a program's reports. Not the program, whose pipeline is large."""

    sites: tuple[Site, ...]
    is_direct: bool


class Program:
    times_itself = False  # in a profile, as a graph of NumPy ops does
    derivatives: Any = None  # made by its first launch on a tensor that wants a gradient

    def __init__(
        self, shader: Shader, pipeline: Any, compilation: Callable[[], Any] | None = None, is_direct: bool = True
    ) -> None:
        self.is_direct = is_direct  # whether it is a user's own kernel, and not an op's
        self.shader = shader
        self.pipeline = pipeline  # None until it has been awaited, or if the kernel touches no memory
        self._compilation = compilation
        arguments = [binding for binding in shader.bindings if binding.argument >= 0]
        # The launch's arrays that it binds, in order; then the positions among those that it reads only and writes.
        self.arrays = tuple(binding.argument for binding in arguments)
        self.reads = tuple((k, b.argument) for k, b in enumerate(arguments) if not b.written)
        self.writes = tuple((k, b.argument) for k, b in enumerate(arguments) if b.written)
        self.vectors = tuple((b.argument, b.vector_bytes) for b in arguments if b.vector_bytes)
        self.reports = any(binding.argument == REPORT_ARGUMENT for binding in shader.bindings)
        self.spills = any(binding.argument == SPILL_ARGUMENT for binding in shader.bindings)
        self.reads_sizes = any(binding.argument == SIZES_ARGUMENT for binding in shader.bindings)
        self.prints = any(site.kind == "print" for site in shader.sites)
        self.sender = Sender(shader.sites, is_direct)
        self.pack = _packer(shader)

    def __str__(self) -> str:
        return self.shader.name

    def awaited_pipeline(self) -> Any:
        if (compilation := self._compilation) is not None:
            self.pipeline, self._compilation = compilation(), None
        return self.pipeline


def _packer(shader: Shader) -> Callable[[Sequence[Any]], bytes]:
    pack = struct.Struct("<" + "".join(_FORMATS[dtype] for _, dtype in shader.scalars)).pack
    if not shader.scalars:
        return lambda scalars: b""
    pick = operator.itemgetter(*(index for index, _ in shader.scalars))
    if len(shader.scalars) == 1:
        return lambda scalars: pack(pick(scalars))
    return lambda scalars: pack(*pick(scalars))


# In a plan it copies `cubes` bytes from the first buffer to the second, as drivers do when given no pipeline.
COPY = Program(Shader("copy", b"", 0, 0, (Binding(0, False), Binding(1, True)), (), ()), None, is_direct=False)
