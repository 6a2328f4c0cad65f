"""One command buffer, with everything that must outlive its execution. Batches are reused."""

from __future__ import annotations

from typing import Any

from cubepy.backends.vulkan.api import NULL, VK, Functions, ffi, struct
from cubepy.backends.vulkan.memory import Allocation, Staging
from cubepy.backends.vulkan.pipelines import Layout

_SETS_PER_POOL = 32
_COMPUTE = VK.PIPELINE_BIND_POINT_COMPUTE
_POLL_NANOSECONDS = 50_000_000  # short, so that Ctrl-C is seen


class Batch:
    def __init__(self, device: Functions, family: int | None, is_secondary: bool = False) -> None:
        """A secondary batch is recorded once, and run from within others."""
        self._device = device
        self._pool = device.create("CommandPool", flags=VK.COMMAND_POOL_CREATE_TRANSIENT_BIT, queueFamilyIndex=family)
        commands = ffi.new("VkCommandBuffer *")
        info = struct(
            "CommandBufferAllocateInfo",
            commandPool=self._pool,
            commandBufferCount=1,
            level=VK.COMMAND_BUFFER_LEVEL_SECONDARY if is_secondary else VK.COMMAND_BUFFER_LEVEL_PRIMARY,
        )
        device.AllocateCommandBuffers(device.owner, info, commands)
        self.commands: int = commands[0]
        self.pointer = commands
        self._fence = ffi.new("VkFence *", device.create("Fence"))
        self._begin_info = struct("CommandBufferBeginInfo", flags=VK.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        if is_secondary:
            self._begin_info = struct(
                "CommandBufferBeginInfo",
                flags=VK.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
                pInheritanceInfo=struct("CommandBufferInheritanceInfo"),
            )
        self._submit_info = struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=commands)
        self._sets: dict[Layout, list[Any]] = {}  # pointers to descriptor sets
        self._vacant_sets: dict[Layout, list[Any]] = {}
        self._written_sets: dict[bytes, Any] = {}
        self.held: set[object] = set()  # pipelines and recordings
        self.garbage: list[Allocation] = []
        self.staging: Staging | None = None
        self.staged = 0

    def begin(self) -> None:
        device = self._device
        device.ResetCommandPool(device.owner, self._pool, 0)
        device.ResetFences(device.owner, 1, self._fence)
        self._vacant_sets, self._written_sets, self.staged = {}, {}, 0
        device.BeginCommandBuffer(self.commands, self._begin_info)

    def submit(self, queue: int) -> None:
        self._device.EndCommandBuffer(self.commands)
        self._device.QueueSubmit(queue, 1, self._submit_info, self._fence[0])

    def has_finished(self, wait: bool = False) -> bool:
        device = self._device
        if wait:
            return bool(device.WaitForFences(device.owner, 1, self._fence, 1, _POLL_NANOSECONDS) == VK.SUCCESS)
        return bool(device.GetFenceStatus(device.owner, self._fence[0]) == VK.SUCCESS)

    def bind_set(self, layout: Layout, descriptors: bytes) -> None:
        """Push descriptors would be simpler, but cost an NVIDIA GPU 0.4 µs more for each dispatch."""
        device = self._device
        if (pointer := self._written_sets.get(descriptors)) is None:  # the pool hands a loop the same buffers again
            pointer = (self._vacant_sets.get(layout) or self._more_sets(layout)).pop()
            device.UpdateDescriptorSetWithTemplate(device.owner, pointer[0], layout.template, descriptors)
            self._written_sets[descriptors] = pointer
        device.CmdBindDescriptorSets(self.commands, _COMPUTE, layout.handle, 0, 1, pointer, 0, NULL)

    def _more_sets(self, layout: Layout) -> list[Any]:
        """Those of earlier uses of this batch first, and then a new pool's."""
        if layout not in self._vacant_sets and layout in self._sets:
            vacant = self._sets[layout].copy()
        else:
            vacant = self._new_sets(layout)
            self._sets.setdefault(layout, []).extend(vacant)
        self._vacant_sets[layout] = vacant
        return vacant

    def _new_sets(self, layout: Layout) -> list[Any]:
        device, handles = self._device, ffi.new("VkDescriptorSet[]", _SETS_PER_POOL)
        count = _SETS_PER_POOL * max(1, layout.buffers)
        sizes = struct("DescriptorPoolSize", type=VK.DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptorCount=count)
        pool = device.create("DescriptorPool", maxSets=_SETS_PER_POOL, poolSizeCount=1, pPoolSizes=sizes)
        layouts = ffi.new("VkDescriptorSetLayout[]", [layout.set_layout[0]] * _SETS_PER_POOL)
        info = struct(
            "DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=_SETS_PER_POOL, pSetLayouts=layouts
        )
        try:
            device.AllocateDescriptorSets(device.owner, info, handles)
        except BaseException:
            device.DestroyDescriptorPool(device.owner, pool, NULL)
            raise
        return [ffi.new("VkDescriptorSet *", handle) for handle in handles]
