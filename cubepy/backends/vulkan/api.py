"""Vulkan's constants, structures and functions as Python sees them."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.backends.driver import RESTART
from cubepy.backends.vulkan import compiled
from cubepy.errors import DeviceError, OutOfMemoryError

ffi: Any = compiled.ffi
NULL = ffi.NULL


class _Constants:
    """`VK.SUCCESS` is `VK_SUCCESS`."""

    def __getattr__(self, name: str) -> int:
        value: int = ffi.typeof("enum VkConstant").relements[f"VK_{name}"]
        setattr(self, name, value)
        return value


VK = _Constants()

# A structure does not own what it points to, so this does.
_pointees: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@functools.cache
def structure_type(name: str) -> str:
    """ "FENCE_CREATE_INFO" for "FenceCreateInfo"."""
    return re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=SM|CI)|(?<=[0-9])(?=[A-Z](?!it))|(?<=[a-z])(?=[234]|16Bit)", "_", name
    ).upper()


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new `Vk<name>`, with its `sType` set."""
    pointer = ffi.new(f"Vk{name} *", fields)
    if hasattr(pointer, "sType"):
        pointer.sType = getattr(VK, f"STRUCTURE_TYPE_{structure_type(name)}")
    _pointees[pointer] = fields
    return pointer


def chain(first: Any, *rest: Any) -> Any:
    for earlier, later in zip((first, *rest), rest, strict=False):
        earlier.pNext = later
    return first


def strings(texts: Sequence[str]) -> Any:
    items = [ffi.new("char[]", text.encode()) for text in texts]
    array = ffi.new("char *[]", [*items, NULL])
    _pointees[array] = items
    return array


def check(result: int, function: str) -> None:
    if result >= 0:
        return
    names = ffi.typeof("enum VkConstant").elements
    message = f"{function} failed with {names.get(result, f'error {result}')}"
    if result in (VK.ERROR_OUT_OF_HOST_MEMORY, VK.ERROR_OUT_OF_DEVICE_MEMORY, VK.ERROR_TOO_MANY_OBJECTS):
        raise OutOfMemoryError(message)
    if result == VK.ERROR_DEVICE_LOST:
        message += f". A kernel ran too long, or an unchecked one went out of range. {RESTART}"
    raise DeviceError(message)


class Functions:
    """`functions.CreateFence` is `vkCreateFence`. Those that return a `VkResult` raise on failure."""

    def __init__(self, find: Callable[[int, bytes], Any], owner: int) -> None:
        self._find = find
        self.owner = owner

    def __getattr__(self, name: str) -> Callable[..., Any]:
        address = self._find(self.owner, f"vk{name}".encode())
        if address == NULL:
            raise DeviceError(f"the Vulkan driver has no vk{name}; cubepy needs Vulkan 1.1")
        raw = ffi.cast(f"PFN_vk{name}", address)

        def checked(*args: Any) -> int:
            result: int = raw(*args)
            check(result, f"vk{name}")
            return result

        function: Callable[..., Any] = checked if ffi.typeof(raw).result.cname == "int32_t" else raw
        setattr(self, name, function)
        return function

    def create(self, kind: str, **fields: Any) -> int:
        """Call `vkCreate<kind>` on the device, with a `Vk<kind>CreateInfo` of the fields."""
        handle = ffi.new(f"Vk{kind} *")
        getattr(self, f"Create{kind}")(self.owner, struct(f"{kind}CreateInfo", **fields), NULL, handle)
        return int(handle[0])

    def listing(self, function: str, item: str, *args: Any, **preset: int) -> list[Any]:
        """Call a function twice, for the count and then for the items."""
        count = ffi.new("uint32_t *")
        getattr(self, function)(*args, count, NULL)
        items = ffi.new(f"Vk{item}[]", [preset] * count[0] if preset else count[0])
        getattr(self, function)(*args, count, items)
        # Copies, since an element does not keep its array alive.
        return [ffi.new(f"Vk{item} *", items[k])[0] for k in range(count[0])]
