"""Memory for arrays, device-local while there is any, and host-visible memory for moving them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cubepy.backends.vulkan.api import NULL, VK, Functions, ffi, struct
from cubepy.dsl.types import HostArray
from cubepy.errors import DeviceError, OutOfMemoryError

# Drivers may allow only 4,096 allocations, so small arrays of one size share one.
_SLAB_BYTES = 1 << 20
_MAX_SLOTS = 256
_ORDINARY = 0xF  # the flags of memory types that need no feature: device-local, host-visible, coherent and cached
DESCRIPTOR_BYTES = ffi.sizeof("VkDescriptorBufferInfo")


@dataclass(eq=False)
class Slab:
    """A buffer with memory of its own, cut into equal slots."""

    buffer: int
    memory: int
    heap: int = 0
    size: int = 0  # of its memory
    slots: int = 1
    vacant: list[int] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Allocation:
    slab: Slab
    offset: int
    size: int
    descriptor: bytes
    # The barrier count at its last read and write: equal to today's means that none has come since.
    read_at: int = -1
    written_at: int = -1


@dataclass(eq=False)
class Staging:
    buffer: int
    bytes: HostArray


def describe(slab: Slab, offset: int, size: int) -> bytes:
    return bytes(ffi.buffer(struct("DescriptorBufferInfo", buffer=slab.buffer, offset=offset, range=size)))


class Heap:
    def __init__(self, device: Functions, properties: Any, max_allocations: int, is_discrete: bool) -> None:
        self._device = device
        # An integrated GPU may call only a little of its memory local, though the rest is as near. A card would
        # reach the rest over its bus, many times more slowly.
        self._for_arrays = [VK.MEMORY_PROPERTY_DEVICE_LOCAL_BIT] + [0] * (not is_discrete)
        self._allocations, self._max_allocations = 0, max_allocations  # to pass it is undefined, not an error
        self._types = [properties.memoryTypes[k] for k in range(properties.memoryTypeCount)]
        self._sizes = [properties.memoryHeaps[k].size for k in range(properties.memoryHeapCount)]
        self._used = [0] * len(self._sizes)
        self._with_room: dict[int, list[Slab]] = defaultdict(list)

    def allocate(self, size: int) -> Allocation:
        slabs = self._with_room[size]
        if not slabs:
            slots = max(1, min(_MAX_SLOTS, _SLAB_BYTES // size))
            slab = self._slab(size * slots, self._for_arrays)
            slab.slots, slab.vacant = slots, list(range(0, size * slots, size))
            slabs.append(slab)
        slab = slabs[-1]
        offset = slab.vacant.pop()
        if not slab.vacant:
            slabs.pop()
        return Allocation(slab, offset, size, describe(slab, offset, size))

    def release(self, allocation: Allocation) -> None:
        """No queued work may still use it."""
        slab, slabs = allocation.slab, self._with_room[allocation.size]
        if not slab.vacant:
            slabs.append(slab)
        slab.vacant.append(allocation.offset)
        if len(slab.vacant) == slab.slots:
            slabs.remove(slab)
            self._destroy(slab)

    def staging(self, size: int) -> Staging:
        # Coherent memory always exists, and needs no flushing. Uncached memory is very slow to read.
        coherent = VK.MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK.MEMORY_PROPERTY_HOST_COHERENT_BIT
        slab = self._slab(size, [coherent | VK.MEMORY_PROPERTY_HOST_CACHED_BIT, coherent])
        address = ffi.new("void **")
        try:
            self._device.MapMemory(self._device.owner, slab.memory, 0, size, 0, address)
        except DeviceError as error:  # such as when addresses have run out
            self._destroy(slab)
            raise OutOfMemoryError(str(error)) from None
        return Staging(slab.buffer, np.frombuffer(ffi.buffer(address[0], size), np.uint8))

    def _slab(self, size: int, preferences: list[int]) -> Slab:
        if self._allocations >= self._max_allocations:
            raise OutOfMemoryError(f"the driver allows only {self._max_allocations:,} blocks of memory")
        device = self._device
        usage = VK.BUFFER_USAGE_STORAGE_BUFFER_BIT | VK.BUFFER_USAGE_TRANSFER_SRC_BIT | VK.BUFFER_USAGE_TRANSFER_DST_BIT
        slab = Slab(device.create("Buffer", size=size, usage=usage), 0)
        self._allocations += 1
        try:
            needs = struct("MemoryRequirements")
            device.GetBufferMemoryRequirements(device.owner, slab.buffer, needs)
            self._give_memory(slab, needs, preferences)
            device.BindBufferMemory(device.owner, slab.buffer, slab.memory, 0)
        except BaseException:
            self._destroy(slab)
            raise
        return slab

    def _give_memory(self, slab: Slab, needs: Any, preferences: list[int]) -> None:
        # The specification orders the types so that a heap's first match is its plainest and fastest.
        types: dict[int, int] = {}
        for flags in preferences:
            for k, kind in enumerate(self._types):
                if needs.memoryTypeBits >> k & 1 and kind.propertyFlags & (flags | ~_ORDINARY) == flags:
                    types.setdefault(kind.heapIndex, k)
        refusal, memory = f"{needs.size:,} bytes are more than the device's memory", ffi.new("VkDeviceMemory *")
        # A full heap comes last: some drivers go on giving from one, and then page.
        for heap in sorted(types, key=lambda heap: self._used[heap] + needs.size > self._sizes[heap]):
            if needs.size <= self._sizes[heap]:
                info = struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=types[heap])
                try:
                    self._device.AllocateMemory(self._device.owner, info, NULL, memory)
                except OutOfMemoryError as error:
                    refusal = str(error)
                    continue
                slab.memory, slab.heap, slab.size = memory[0], heap, needs.size
                self._used[heap] += needs.size
                return
        raise OutOfMemoryError(refusal)

    def _destroy(self, slab: Slab) -> None:
        self._device.DestroyBuffer(self._device.owner, slab.buffer, NULL)
        self._device.FreeMemory(self._device.owner, slab.memory, NULL)
        self._allocations -= 1
        self._used[slab.heap] -= slab.size
