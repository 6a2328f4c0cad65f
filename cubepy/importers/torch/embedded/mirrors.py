"""Copies of PyTorch's weights on a device, and whether they are still current.

A tensor's version misses writes through `.data` and NumPy. So its storage is made copy-on-write, with no second owner.
PyTorch ends that state, at no cost, whenever it hands out a pointer that could write: it is a dirty bit. A pointer
from before is not seen, so a weight that may have one is compared with a copy in each call instead.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.embedded.transfers import uploaded
from cubepy.tensors import Tensor

_is_unwritten, _address = torch._C._is_cow_tensor, getattr(torch.Tensor, "const_data_ptr", torch._C._data_address)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # NaN and -0.0 compare by these
_COSTLY_BYTES, _COSTLY_CALLS = 1 << 20, 10  # of comparing, which are worth a warning


@dataclass
class _Copy:
    tensor: Tensor
    bits: Any  # what the weight held, unless its storage is watched
    is_foreign: bool  # whether its storage cannot be

    def matches(self, weight: Any) -> bool:
        return _is_unwritten(weight) if self.bits is None else torch.equal(_bits(weight), self.bits)


class _Storages:
    def __init__(self) -> None:
        self.copies = weakref.WeakKeyDictionary[Any, dict[Any, _Copy]]()  # of each view, on each device
        self.mark = object()  # replaced when one is watched anew, which hides earlier writes from other observers
        self.lock = threading.RLock()


_storages = _Storages()


def _bits(weight: Any) -> Any:
    return weight.detach().resolve_neg().view(_BITS[weight.element_size()])


def _is_alone(weight: Any, storage: Any, in_autograd: bool) -> bool:
    """A NumPy view or a DLPack capsule holds either another tensor of the storage, or this one. So may autograd."""
    is_whole = weight.nbytes == storage.nbytes() > 0 and 0 not in weight.stride()
    is_held = not (in_autograd or weight.requires_grad) and weight._use_count() > 1
    return is_whole and not is_held and torch._C._storage_Use_Count(storage._cdata) == 2  # one is `storage` itself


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
    if copy is None or not copy.matches(weight):
        was_unwritten = _is_unwritten(weight)
        tensor = uploaded(weight.detach().clone() if was_unwritten else weight, place)
        copy = views[key] = _Copy(tensor, None, copy is not None and copy.is_foreign)
        if was_unwritten and any(other.bits is None for other in views.values() if other is not copy):
            return copy
    elif copy.bits is None:
        return copy
    if not copy.is_foreign and _is_alone(weight, storage, in_autograd):
        _bits(weight).numpy()  # which fixes its size: PyTorch corrupts a copy-on-write storage that grows
        copy.is_foreign = not _watch(weight, storage)
        if not copy.is_foreign:
            copy.bits = None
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
        self._costly_calls = 0

    def is_surely_current(self, weights: Sequence[Any]) -> bool:
        """Whether `tensors` would give what it gave last. It runs no Python for each weight."""
        return (
            all(map(_is_unwritten, weights))
            and list(map(_address, weights)) == self._addresses
            and self._mark is _storages.mark
        )

    def tensors(self, weights: Sequence[Any]) -> list[Tensor]:
        """They are shared, and must not be written."""
        with _storages.lock:
            copies = [_copy_of(weight, self._place, self._in_autograd) for weight in weights]
            compared = [copy.bits.nbytes for copy in copies if copy.bits is not None]
            self._mark, self._addresses = object() if compared else _storages.mark, list(map(_address, weights))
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
