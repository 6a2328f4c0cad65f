"""`cb.deploy.load`: a bundle as a function of NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cubepy.deploy.format import reader
from cubepy.deploy.format.contents import MAGIC, Contents, TensorSpec
from cubepy.deploy.playback import Playback
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, BundleError, DTypeError, ShapeError
from cubepy.nn.files import PathName, access_error, as_path
from cubepy.runtime.arrays import convert_in_range
from cubepy.runtime.device import Device
from cubepy.runtime.device import device as find_device
from cubepy.tensors.ops.creation import as_numbers

OWN_NOTES = "cubepy."  # how the keys start that are not the user's
RETURNS_NOTE = OWN_NOTES + "returns"  # "array", "tuple" or "dict"

Source = PathName | bytes | bytearray | memoryview


class Bundle:
    """Call it with arrays, by position or by name. It returns what the model did: an array, a tuple or a dict.

    `inputs` and `outputs` have the example's shapes, and `batch_sizes` lists the sizes that axis 0 may have.
    Threads may share it.
    """

    def __init__(self, contents: Contents, device: Device) -> None:
        variants, notes = contents.variants, contents.notes
        self.device = device
        self.inputs, self.outputs = variants[0].inputs, variants[0].outputs
        self.batch_sizes = tuple(sorted(variant.batch_size for variant in variants))
        self.metadata = MappingProxyType({key: text for key, text in notes.items() if not key.startswith(OWN_NOTES)})
        self._returns = notes.get(RETURNS_NOTE, "dict")
        self._variants = {tuple(x.shape for x in each.inputs): number for number, each in enumerate(variants)}
        self._contents, self._playback = contents, Playback(contents, device._queue)

    def _on_device(self, device: Device) -> Bundle:
        """For `nn.Serving`, which has a worker on each of its devices."""
        return self if device is self.device else Bundle(self._contents, device)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        inputs = [as_input(spec, value) for spec, value in zip(self.inputs, self._ordered(arrays, named), strict=True)]
        shapes = tuple(array.shape for array in inputs)
        if shapes not in self._variants:
            raise ShapeError(
                f"the bundle takes {' or '.join(map(self._described, self._variants))}, not {self._described(shapes)}. "
                "It runs the shapes that it was exported for, and `batch_sizes=` adds more."
            )
        outputs = self._playback.run(self._variants[shapes], inputs)
        if self._returns == "dict":
            return {spec.name: array for spec, array in zip(self.outputs, outputs, strict=True)}
        return outputs[0] if self._returns == "array" and len(outputs) == 1 else tuple(outputs)

    def _ordered(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [spec.name for spec in self.inputs]
        if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
            given = f"{len(arrays)} by position" + f" and {', '.join(named)} by name" * bool(named)
            raise ArgumentError(f"the bundle's inputs are {', '.join(names) or 'none'}, and it got {given}")
        return [*arrays, *(named[name] for name in names[len(arrays) :])]

    def _described(self, shapes: Sequence[tuple[int, ...]]) -> str:
        return ", ".join(f"{spec.name} {shape}" for spec, shape in zip(self.inputs, shapes, strict=True))

    def __repr__(self) -> str:
        return f"<cubepy bundle ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"


def as_input(spec: TensorSpec, value: Any) -> HostArray:
    """Floats are rounded, and all must fit. Nothing is changed from one kind to the other, or to bool."""
    array = as_numbers(value, spec.dtype)
    kinds = "f" if spec.dtype.is_float else "iub" if spec.dtype.is_integer else "b"
    is_literal = not hasattr(value, "dtype") and spec.dtype.is_float  # such as [[1, 2]]
    if array.dtype.kind not in kinds and not is_literal:
        raise DTypeError(f"input `{spec.name}` takes {spec.dtype}, not {array.dtype}. Convert it with .astype().")
    return convert_in_range(array, spec.dtype, f"input `{spec.name}`")


def read(source: Source) -> Contents:
    if isinstance(source, bytes | bytearray | memoryview):
        return reader.decode(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"a bundle is loaded from a path or from bytes, not from a {type(source).__name__}")
    try:
        with open(as_path(source, "a bundle"), "rb") as file:
            start = file.read(len(MAGIC))
            reader.require_magic(start)  # before a large file of another kind is read
            return reader.decode(start + file.read())
    except OSError as error:
        raise access_error("read", source, error) from error
    except BundleError as error:
        raise BundleError(f"{os.fspath(source)}: {error}") from None


def load(source: Source, device: Device | str | None = None) -> Bundle:
    """The bundle in a file, or in bytes, ready to run on `device` or the current one. It needs no model code.

    A bundle holds shader code: load only those that you would trust as programs.
    """
    return Bundle(read(source), find_device(device))
