"""Copies of PyTorch's weights on a device, and whether they are still current.

A tensor's version misses writes through `.data` and NumPy. So its storage is made copy-on-write, with no second owner.
PyTorch ends that state, at no cost, whenever it hands out a pointer that could write: it is a dirty bit. A pointer
from before is not seen, so a weight that may have one is compared with a copy in each call instead. A bare address
leaves no trace at all. For that, a few elements of every weight are read in each call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.embedded.transfers import uploaded
from cubepy.tensors import Tensor

_is_unwritten, _address = torch._C._is_cow_tensor, getattr(torch.Tensor, "const_data_ptr", torch._C._data_address)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # NaN and -0.0 compare by these
_COSTLY_BYTES, _COSTLY_CALLS = 1 << 20, 10  # of comparing, which are worth a warning
_SAMPLED = np.linspace(0, 1, 4)  # the fractions of a weight at which it is read


def _start(weight: Any) -> int:
    return int(_address(weight) - weight.storage_offset() * weight.element_size())


class _Sample:
    """The bytes at some addresses. Read it only while they are known to be a weight's."""

    def __init__(self, addresses: np.ndarray) -> None:
        self.addresses, first = addresses, int(addresses.min())
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * (int(addresses.max()) + 1 - first)).from_address(first))
        self._offsets = (addresses - np.uint64(first)).astype(np.intp)
        self._held = self._memory.take(self._offsets).tobytes()

    @classmethod
    def of(cls, weight: Any) -> _Sample:
        """It is of the whole storage, as being watched is."""
        size = weight.element_size()
        elements = (_SAMPLED * (weight.untyped_storage().nbytes() // size - 1)).astype(np.uint64)
        return cls(np.uint64(_start(weight)) + (elements[:, None] * size + np.arange(size, dtype=np.uint64)).ravel())

    def holds(self) -> bool:
        return self._memory.take(self._offsets).tobytes() == self._held


@dataclass
class _Copy:
    tensor: Tensor
    bits: Any  # what the weight held, unless its storage is watched
    is_foreign: bool  # whether its storage cannot be
    sample: _Sample | None = None  # if it is

    def matches(self, weight: Any) -> bool:
        return _is_unwritten(weight) if self.bits is None else torch.equal(_bits(weight), self.bits)

    def was_written_unseen(self, weight: Any) -> bool:
        if self.sample is None or not _is_unwritten(weight) or self.sample.addresses[0] != _start(weight):
            return False
        return not self.sample.holds()


class _Storages:
    def __init__(self) -> None:
        self.copies = weakref.WeakKeyDictionary[Any, dict[Any, _Copy]]()  # of each view, on each device
        self.mark = object()  # replaced when one is watched anew, which hides earlier writes from other observers
        self.lock = threading.RLock()


_storages = _Storages()


def _bits(weight: Any) -> Any:
    return weight.detach().resolve_neg().view(_BITS[weight.element_size()])


class _Counting(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any) -> int:
        return int(x._use_count())


@functools.cache
def _held_by_a_function() -> int:
    """The references that an `autograd.Function` has to each argument while it runs."""
    return int(_Counting.apply(torch.empty(0, device="cpu"))) - 1


def _is_held(weight: Any, in_autograd: bool) -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        # The node that sums its gradient holds it too. There may be none yet, so one is made.
        has_node = weight.requires_grad and weight.is_leaf and not weight.is_inference()
        nodes = [torch.autograd.graph.get_gradient_edge(weight)] if has_node else []
        return bool(weight._use_count() > 1 + len(nodes) + in_autograd * _held_by_a_function())


def _is_alone(weight: Any, storage: Any, in_autograd: bool) -> bool:
    """A NumPy view or a DLPack capsule holds either another tensor of the storage, or this one."""
    is_whole = weight.nbytes == storage.nbytes() > 0 and 0 not in weight.stride()
    is_shared = torch._C._storage_Use_Count(storage._cdata) > 2  # one is `storage` itself
    return is_whole and not is_shared and not _is_held(weight, in_autograd)


def _is_in_checkpoint(address: int) -> bool:
    """Whether that is in a private mapping of a safetensors file, where `from_pretrained` leaves weights."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, modes, _, _, _, *path in (line.rstrip().split(maxsplit=5) for line in maps):
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop and modes.endswith(b"p") and path and path[0].startswith(b"/"):
                with open(path[0], "rb") as file:
                    return file.read(10)[8:] == b'{"'
    return False


def _watch(weight: Any, storage: Any) -> bool:
    """False for memory that is not PyTorch's own, such as NumPy's or another process's."""
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:
        if not (hasattr(storage, "_swap_data_ptr_") and _is_in_checkpoint(_address(weight))):
            return False
        storage._swap_data_ptr_(storage.clone())
        torch._lazy_clone(weight.detach())
    _storages.mark = object()
    return True


def _copy_of(weight: Any, place: Place, in_autograd: bool) -> _Copy:
    storage = weight.untyped_storage()
    views = _storages.copies.setdefault(storage, {})
    key = place, weight.dtype, weight.shape, weight.stride(), weight.storage_offset()
    copy = views.get(key)
    if copy is not None and copy.was_written_unseen(weight):
        weight.data_ptr()  # ends the watch, for every view and device
        copy.is_foreign = True
    if copy is None or not copy.matches(weight):
        was_unwritten = _is_unwritten(weight)
        tensor = uploaded(weight.detach().clone() if was_unwritten else weight, place)
        copy = views[key] = _Copy(tensor, None, copy is not None and copy.is_foreign)
        if was_unwritten and any(other.bits is None for other in views.values() if other is not copy):
            copy.sample = _Sample.of(weight)
            return copy
    elif copy.bits is None:
        return copy
    if not copy.is_foreign and _is_alone(weight, storage, in_autograd):
        _bits(weight).numpy()  # which fixes its size: PyTorch corrupts a copy-on-write storage that grows
        copy.is_foreign = not _watch(weight, storage)
        if not copy.is_foreign:
            copy.bits, copy.sample = None, _Sample.of(weight)
            _storages.copies[storage] = {key: copy}
            return copy
    if copy.bits is None:
        copy.bits = _bits(weight).clone()
    return copy


class Mirror:
    """Of one list of weights, whose shapes and dtypes stay the same."""

    def __init__(self, place: Place, in_autograd: bool) -> None:
        self._place, self._in_autograd = place, in_autograd
        self._mark, self._addresses = object(), list[int]()
        self._sample: _Sample | None = None
        self._costly_calls = 0

    def is_surely_current(self, weights: Sequence[Any]) -> bool:
        """Whether `tensors` would give what it gave last. It runs no Python for each weight."""
        return (
            all(map(_is_unwritten, weights))
            and list(map(_address, weights)) == self._addresses
            and self._mark is _storages.mark
            and (self._sample is None or self._sample.holds())
        )

    def tensors(self, weights: Sequence[Any]) -> list[Tensor]:
        """They are shared, and must not be written."""
        with _storages.lock:
            copies = [_copy_of(weight, self._place, self._in_autograd) for weight in weights]
            compared = [copy.bits.nbytes for copy in copies if copy.bits is not None]
            self._mark, self._addresses = object() if compared else _storages.mark, list(map(_address, weights))
            sampled = [copy.sample.addresses for copy in copies if copy.sample is not None and not compared]
            self._sample = _Sample(np.concatenate(sampled)) if sampled else None
        self._costly_calls += sum(compared) >= _COSTLY_BYTES
        if self._costly_calls == _COSTLY_CALLS:
            self._costly_calls += 1
            warnings.warn(
                f"cubepy reads {sum(compared) / 2**20:.0f} MiB of weights in every call to see if they have changed, "
                "because something shares their memory: a state_dict, a NumPy array, a file, or a result with a "
                "gradient. Delete that, or run `for w in model.parameters(): w.data = w.data.clone()`.",
                stacklevel=2,
            )
        return [copy.tensor for copy in copies]
