"""Compute pipelines and their layouts."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from cubepy.backends.shader import Shader
from cubepy.backends.spirv.binary import Binary
from cubepy.backends.turnip import unguarded_code_error
from cubepy.backends.vulkan.api import NULL, VK, Functions, ffi, struct
from cubepy.backends.vulkan.memory import DESCRIPTOR_BYTES
from cubepy.backends.vulkan.physical import PhysicalDevice
from cubepy.dsl.ir.nodes import REPORT_ARGUMENT


@dataclass(eq=False, slots=True)
class Layout:
    """Shared by all pipelines with the same number of buffers."""

    handle: int
    set_layout: Any  # a pointer to the handle
    template: int
    buffers: int


@dataclass(eq=False)
class Pipeline:
    handle: int
    layout: Layout
    writes: tuple[bool, ...]


class Pipelines:
    def __init__(self, device: Functions, physical: PhysicalDevice) -> None:
        self._device = device
        self._physical = physical
        self._lock = threading.Lock()
        self._layout = functools.cache(self._new_layout)
        self._dropped: deque[int] = deque()  # filled by the garbage collector, on any thread

    def create(self, shader: Shader, saved: bytes) -> tuple[Pipeline, bytes]:
        if self._physical.target.miscompiles_signed_max and Binary(shader.code).has_signed_max():
            raise unguarded_code_error(shader.name, shader.is_raw)
        device = self._device
        with self._lock:
            while self._dropped:
                device.DestroyPipeline(device.owner, self._dropped.pop(), NULL)
            layout, handle = self._layout(len(shader.bindings)), ffi.new("VkPipeline *")
        module = cache = 0
        try:
            module = device.create("ShaderModule", codeSize=len(shader.code), pCode=ffi.new("char[]", shader.code))
            cache = device.create("PipelineCache", initialDataSize=len(saved), pInitialData=ffi.new("char[]", saved))
            stage = self._stage(shader, module)
            info = struct("ComputePipelineCreateInfo", stage=stage[0], layout=layout.handle)
            device.CreateComputePipelines(device.owner, cache, 1, info, NULL, handle)
            # Kernels claim their part of the report buffer atomically, so it never orders them.
            writes = tuple(binding.written and binding.argument != REPORT_ARGUMENT for binding in shader.bindings)
            pipeline = Pipeline(handle[0], layout, writes)
            weakref.finalize(pipeline, self._dropped.append, handle[0])
            return pipeline, saved or self._cache_data(cache)
        finally:
            device.DestroyShaderModule(device.owner, module, NULL)
            device.DestroyPipelineCache(device.owner, cache, NULL)

    def _stage(self, shader: Shader, module: int) -> Any:
        planes: dict[str, Any] = {}
        size = self._physical.limits.plane_size
        uses_planes = {"planes", "fragments"} & set(shader.features)
        if uses_planes and size and shader.units <= size * self._physical.controlled_planes:
            planes["pNext"] = struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=size)
        # Vulkan fills planes only where they divide the cube's size along x.
        if uses_planes and size and self._physical.fills_planes and shader.units // shader.rows % size == 0:
            planes["flags"] = VK.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        name = ffi.new("char[]", shader.entry_point.encode())
        return struct(
            "PipelineShaderStageCreateInfo", stage=VK.SHADER_STAGE_COMPUTE_BIT, module=module, pName=name, **planes
        )

    def _cache_data(self, cache: int) -> bytes:
        size = ffi.new("size_t *")
        self._device.GetPipelineCacheData(self._device.owner, cache, size, NULL)
        data = ffi.new("char[]", size[0] + 1)
        self._device.GetPipelineCacheData(self._device.owner, cache, size, data)
        return bytes(ffi.buffer(data, size[0]))

    def _new_layout(self, buffers: int) -> Layout:
        device = self._device
        compute, storage = VK.SHADER_STAGE_COMPUTE_BIT, VK.DESCRIPTOR_TYPE_STORAGE_BUFFER
        set_layout = ffi.new("VkDescriptorSetLayout *")
        set_layout[0] = device.create(
            "DescriptorSetLayout",
            bindingCount=buffers,
            pBindings=ffi.new("VkDescriptorSetLayoutBinding[]", [(k, storage, 1, compute) for k in range(buffers)]),
        )
        handle = device.create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=set_layout,
            pushConstantRangeCount=1,
            pPushConstantRanges=struct(
                "PushConstantRange", stageFlags=compute, size=self._physical.target.parameter_bytes
            ),
        )
        entries = [(k, 0, 1, storage, k * DESCRIPTOR_BYTES, DESCRIPTOR_BYTES) for k in range(buffers)]
        template = device.create(
            "DescriptorUpdateTemplate",
            descriptorUpdateEntryCount=buffers,
            pDescriptorUpdateEntries=ffi.new("VkDescriptorUpdateTemplateEntry[]", entries),
            templateType=VK.DESCRIPTOR_UPDATE_TEMPLATE_TYPE_DESCRIPTOR_SET,
            descriptorSetLayout=set_layout[0],
        )
        return Layout(handle, set_layout, template, buffers)
