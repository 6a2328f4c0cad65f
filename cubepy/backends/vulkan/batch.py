"""One command buffer, with everything that must outlive its execution. Batches are reused."""

from __future__ import annotations

from cubepy.backends.vulkan.api import NULL, VK, Functions, ffi, struct
from cubepy.backends.vulkan.memory import Allocation, Staging
from cubepy.backends.vulkan.physical import MAX_BINDINGS
from cubepy.backends.vulkan.pipelines import Layout

_SETS_PER_POOL = 64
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
        self._descriptor_pools: list[int] = []
        self._sets = 0
        self.held: set[object] = set()  # pipelines and recordings
        self.garbage: list[Allocation] = []
        self.staging: Staging | None = None
        self.staged = 0

    def begin(self) -> None:
        device = self._device
        device.ResetCommandPool(device.owner, self._pool, 0)
        device.ResetFences(device.owner, 1, self._fence)
        for pool in self._descriptor_pools:
            device.ResetDescriptorPool(device.owner, pool, 0)
        self._sets = self.staged = 0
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
        """For drivers without push descriptors: a fresh set, from pools that never run out."""
        device, number = self._device, self._sets // _SETS_PER_POOL
        if number == len(self._descriptor_pools):
            sizes = struct(
                "DescriptorPoolSize",
                type=VK.DESCRIPTOR_TYPE_STORAGE_BUFFER,
                descriptorCount=_SETS_PER_POOL * MAX_BINDINGS,
            )
            self._descriptor_pools.append(
                device.create("DescriptorPool", maxSets=_SETS_PER_POOL, poolSizeCount=1, pPoolSizes=sizes)
            )
        pool, handle = self._descriptor_pools[number], ffi.new("VkDescriptorSet *")
        info = struct(
            "DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=1, pSetLayouts=layout.set_layout
        )
        self._sets += 1
        device.AllocateDescriptorSets(device.owner, info, handle)
        device.UpdateDescriptorSetWithTemplate(device.owner, handle[0], layout.template, descriptors)
        device.CmdBindDescriptorSets(
            self.commands, VK.PIPELINE_BIND_POINT_COMPUTE, layout.handle, 0, 1, handle, 0, NULL
        )
