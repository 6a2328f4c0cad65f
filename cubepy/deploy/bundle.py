"""`cb.deploy.load`: a bundle as a function of NumPy arrays."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cubepy.deploy.choosing import Shapes
from cubepy.deploy.format import reader
from cubepy.deploy.format.contents import MAGIC, Contents, Entry, Port, TensorSpec
from cubepy.deploy.format.formulas import specs_of
from cubepy.deploy.format.source import Source
from cubepy.deploy.playback import Playback
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, BundleError, DTypeError
from cubepy.nn.files import PathName, access_error, as_path
from cubepy.runtime.arrays import convert_in_range
from cubepy.runtime.device import Device
from cubepy.runtime.device import device as find_device
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Operation
from cubepy.tensors.ops.creation import as_numbers
from cubepy.tensors.ops.randomness import require_seed

OWN_NOTES = "cubepy."  # how the keys start that are not the user's

Loadable = PathName | bytes | bytearray | memoryview


class Bundle:
    """Call it with arrays, by position or by name. It returns what the model did: an array, a tuple or a dict.

    `entries` names its functions, and `bundle[name]` is one of them, with the same weights and state. `has_state` says
    whether a call can change what later ones give, other than by drawing random numbers. Threads may share it.
    """

    def __init__(self, contents: Contents, device: Device) -> None:
        self.device, self._playback = device, Playback(contents, device._queue)
        self.metadata = MappingProxyType({k: text for k, text in contents.notes.items() if not k.startswith(OWN_NOTES)})
        self.has_state = self._playback.has_state
        self._entries = dict(enumerate(contents.entries))

    @property
    def entries(self) -> tuple[str, ...]:
        """The one function of a bundle that was not made from a dict is named `""`."""
        return tuple(entry.name for entry in self._entries.values())

    def __getitem__(self, name: str) -> Bundle:
        chosen = copy.copy(self)
        chosen._entries = {number: entry for number, entry in self._entries.items() if entry.name == name}
        if not chosen._entries:
            others = f"Its entries are {', '.join(self.entries)}" if any(self.entries) else "Call the bundle itself"
            raise ArgumentError(f"the bundle has no entry {name!r}. {others}.")
        return chosen

    __iter__ = None  # or Python would ask for entries 0, 1 and so on

    @property
    def _entry(self) -> Entry:
        first, *others = self._entries.values()
        if others:
            raise ArgumentError(
                f"the bundle has several entries: {', '.join(self.entries)}. Choose one, as in bundle[{first.name!r}]."
            )
        return first

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """With the example's shapes, but for axes that are dims."""
        return specs_of(self._entry, first := self._entry.variants[0], first.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return specs_of(self._entry, first := self._entry.variants[0], first.outputs)

    @property
    def dims(self) -> Mapping[str, Dim]:
        """The sizes that may vary, by name."""
        return MappingProxyType({dim.name: dim for dim in self._entry.dims})

    @property
    def batch_sizes(self) -> Sequence[int]:
        """The sizes that axis 0 of the first input may have, in order."""
        return batch_sizes_of(self._entry)

    def reset(self) -> None:
        """Give the state the value that it had at export. Random numbers go on from where they were."""
        self._playback.reset()

    def seed(self, value: int) -> None:
        """From here on, draw the random numbers that follow `cb.seed(value)`. A bundle starts with a seed of 0."""
        require_seed(value)
        self._playback.seed(operator.index(value))

    def _share_a_plan(self, each_call: Iterable[Shapes]) -> bool:
        """For `nn.Serving`, which pads no input across a branch on its size."""
        return self._playback.share_a_plan(next(iter(self._entries)), each_call)

    def _on_device(self, device: Device) -> Bundle:
        """For `nn.Serving`, which has a worker on each of its devices."""
        if device is self.device:
            return self
        moved = Bundle(self._playback.as_loaded(), device)
        moved._entries = self._entries
        return moved

    def _output_shapes(self, shapes: Shapes) -> Shapes:
        """For `nn.Serving`, which trims the answers of inputs that it has padded."""
        return self._playback.output_shapes(next(iter(self._entries)), shapes)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        returns, ports = self._entry.returns, self._entry.variants[0]
        given = _ordered([port.name for port in ports.inputs], arrays, named)
        inputs = [as_input(port, value) for port, value in zip(ports.inputs, given, strict=True)]
        outputs = self._playback.run(next(iter(self._entries)), inputs)
        if returns == "dict":
            return {port.name: array for port, array in zip(ports.outputs, outputs, strict=True)}
        if returns == "array" and len(outputs) <= 1:
            return outputs[0] if outputs else None
        return tuple(outputs)

    def __repr__(self) -> str:
        def signature(one: Bundle) -> str:
            return f"({', '.join(map(str, one.inputs))}) -> ({', '.join(map(str, one.outputs))})"

        return f"<cubepy bundle {', '.join(name + signature(self[name]) for name in self.entries)}>"


def batch_sizes_of(entry: Entry) -> Sequence[int]:
    sizes = set()
    for variant in entry.variants:
        if not (variant.inputs and variant.inputs[0].shape):
            return (1,)
        operation, size, _ = variant.expressions[variant.inputs[0].shape[0]]
        if operation == Operation.DIM:
            return entry.dims[size].sizes
        sizes.add(size)
    return tuple(sorted(sizes))


def _ordered(names: Sequence[str], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
        given = f"{len(arrays)} by position" + f" and {', '.join(named)} by name" * bool(named)
        raise ArgumentError(f"the bundle's inputs are {', '.join(names) or 'none'}, and it got {given}")
    return [*arrays, *(named[name] for name in names[len(arrays) :])]


def as_input(spec: Port, value: Any) -> HostArray:
    """Floats are rounded, and all must fit. Nothing is changed from one kind to the other, or to bool."""
    array = as_numbers(value, spec.dtype)
    kinds = "f" if spec.dtype.is_float else "iub" if spec.dtype.is_integer else "b"
    is_literal = not hasattr(value, "dtype") and spec.dtype.is_float  # such as [[1, 2]]
    if array.dtype.kind not in kinds and not is_literal:
        raise DTypeError(f"input `{spec.name}` takes {spec.dtype}, not {array.dtype}. Convert it with .astype().")
    return convert_in_range(array, spec.dtype, f"input `{spec.name}`")


@contextlib.contextmanager
def opened(source: Loadable) -> Iterator[Contents]:
    """A file's weights can be read only within the block."""
    if isinstance(source, bytes | bytearray | memoryview):
        view = memoryview(source)
        yield reader.decode(Source.of(view.cast("B") if view.c_contiguous and view.nbytes else bytes(view)))
        return
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"a bundle is loaded from a path or from bytes, not from a {type(source).__name__}")
    try:
        with open(as_path(source, "a bundle"), "rb") as file:

            def read(start: int, end: int) -> bytes:
                file.seek(start)
                return file.read(end - start)

            if file.seekable():
                yield reader.decode(Source(file.seek(0, os.SEEK_END), read))
            else:  # a pipe, which can be read only once
                reader.require_magic(start := file.read(len(MAGIC)))
                yield reader.decode(Source.of(start, file.read()))
    except OSError as error:
        raise access_error("read", source, error) from error
    except BundleError as error:
        raise BundleError(f"{os.fspath(source)}: {error}") from None


def read(source: Loadable) -> Contents:
    """With its weights in memory."""
    with opened(source) as contents:
        return contents._replace(buffers=tuple(each._replace(data=each.data[:]) for each in contents.buffers))


def load(source: Loadable, device: Device | str | None = None) -> Bundle:
    """The bundle in a file, or in bytes, ready to run on `device` or the current one. It needs no model code.

    A bundle holds shader code: load only those that you would trust as programs.
    """
    with opened(source) as contents:
        return Bundle(contents, find_device(device))
