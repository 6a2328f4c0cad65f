"""Finds Vulkan's devices, learns what one can do, and opens it with just that."""

from __future__ import annotations

from typing import Any

from cubepy.backends.driver import DISCRETE, GRANULE, INTEGRATED, SOFTWARE, Adapter, Hardware, Limits
from cubepy.backends.hardware import best_plane_size, identify
from cubepy.backends.raw import WIDE_PLANES, RawLimits, float_atomics
from cubepy.backends.shader import FragmentShape
from cubepy.backends.software import has_loop_faults, loses_loop_values
from cubepy.backends.turnip import miscompiles_signed_max
from cubepy.backends.vulkan.api import NULL, VK, Functions, chain, ffi, strings, struct
from cubepy.backends.vulkan.loader import extensions_of, instance
from cubepy.dsl.target import Target

_VULKAN_1_1 = 1 << 22 | 1 << 12
_MAX_BINDINGS = 32  # as in a bundle
# MoltenVK offers all of Metal's 31 slots, though the scalars take one, and the lengths of arrays another.
_PORTABILITY_BINDINGS = 29

# What each of our features needs: per structure, its extension (None in 1.1) and its flags.
_NEEDS: dict[str, dict[str, tuple[str | None, tuple[str, ...]]]] = {
    "f16": {
        "ShaderFloat16Int8Features": ("VK_KHR_shader_float16_int8", ("shaderFloat16",)),
        "16BitStorageFeatures": (None, ("storageBuffer16BitAccess",)),
    },
    "fragments": {
        "CooperativeMatrixFeaturesKHR": ("VK_KHR_cooperative_matrix", ("cooperativeMatrix",)),
        "VulkanMemoryModelFeatures": (
            "VK_KHR_vulkan_memory_model",
            ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
        ),
    },
    "bf16_fragments": {
        "ShaderBfloat16FeaturesKHR": (
            "VK_KHR_shader_bfloat16",
            ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"),
        ),
    },
    "float_atomics": {
        "ShaderAtomicFloatFeaturesEXT": (
            "VK_EXT_shader_atomic_float",
            ("shaderBufferFloat32Atomics", "shaderBufferFloat32AtomicAdd"),
        ),
    },
    "plane_size_control": {
        "SubgroupSizeControlFeatures": (
            "VK_EXT_subgroup_size_control",
            ("subgroupSizeControl", "computeFullSubgroups"),
        ),
    },
    "integer_dots": {
        "ShaderIntegerDotProductFeatures": ("VK_KHR_shader_integer_dot_product", ("shaderIntegerDotProduct",)),
    },
    # Only raw kernels use these two.
    "wide_planes": {
        "ShaderSubgroupExtendedTypesFeatures": (
            "VK_KHR_shader_subgroup_extended_types",
            ("shaderSubgroupExtendedTypes",),
        ),
    },
    "shared_float_atomics": {
        "ShaderAtomicFloatFeaturesEXT": (
            "VK_EXT_shader_atomic_float",
            ("shaderSharedFloat32Atomics", "shaderSharedFloat32AtomicAdd"),
        ),
    },
}
_RAW_EXTRAS = {
    "wide_planes": WIDE_PLANES,
    "float_atomics": float_atomics("f32", is_shared=False),
    "shared_float_atomics": float_atomics("f32", is_shared=True),
}
_PLAIN_EXTENSIONS = ("VK_KHR_shader_float_controls", "VK_KHR_portability_subset")
# Vulkan itself does not count cores. These are the vendors' extensions that do, each with its structure and field.
_CORE_COUNTS = (
    ("VK_NV_shader_sm_builtins", "ShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
    ("VK_AMD_shader_core_properties2", "ShaderCoreProperties2AMD", "activeComputeUnitCount"),
    ("VK_ARM_shader_core_builtins", "ShaderCoreBuiltinsPropertiesARM", "shaderCoreCount"),
)
_QUICK_DOTS = (
    "VK_KHR_shader_integer_dot_product",
    "ShaderIntegerDotProductProperties",
    "integerDotProduct4x8BitPackedSignedAccelerated",
)
# Drivers that yield to another for the same GPU, the last most readily. Dozen translates to Direct3D.
_SECOND_CHOICES = (
    VK.DRIVER_ID_MESA_NVK,
    VK.DRIVER_ID_AMD_OPEN_SOURCE,
    VK.DRIVER_ID_AMD_PROPRIETARY,
    VK.DRIVER_ID_MESA_DOZEN,
)


def _properties_of(handle: int, name: str) -> Any:
    whole = struct("PhysicalDeviceProperties2")
    wanted = whole if name == "Properties2" else struct(f"PhysicalDevice{name}")
    instance().GetPhysicalDeviceProperties2(handle, whole if wanted is whole else chain(whole, wanted))
    return wanted


def _families(handle: int) -> list[Any]:
    return instance().listing("GetPhysicalDeviceQueueFamilyProperties", "QueueFamilyProperties", handle)


def _compute_family(handle: int) -> int | None:
    """One without graphics if there is any, since long work there does not hold up the display."""
    flags = {k: each.queueFlags for k, each in enumerate(_families(handle)) if each.queueFlags & VK.QUEUE_COMPUTE_BIT}
    return min(flags, key=lambda k: flags[k] & VK.QUEUE_GRAPHICS_BIT, default=None)


def _adapter(handle: int, properties: Any) -> Adapter:
    ranks = {VK.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: DISCRETE, VK.PHYSICAL_DEVICE_TYPE_CPU: SOFTWARE}
    name = ffi.string(properties.deviceName).decode(errors="replace")
    address: tuple[int, ...] = ()
    if "VK_EXT_pci_bus_info" in extensions_of(instance(), "Device", handle):
        pci = _properties_of(handle, "PCIBusInfoPropertiesEXT")
        address = pci.pciDomain, pci.pciBus, pci.pciDevice, pci.pciFunction
    return Adapter(name, ranks.get(properties.deviceType, INTEGRATED), handle, address)


def _demerit(handle: int) -> int:
    is_named = "VK_KHR_driver_properties" in extensions_of(instance(), "Device", handle)
    driver = _properties_of(handle, "DriverProperties").driverID if is_named else 0
    return _SECOND_CHOICES.index(driver) + 1 if driver in _SECOND_CHOICES else 0


def adapters(graphics_api: str | None) -> list[Adapter]:
    """In the loader's order, but a GPU's lesser drivers come last."""
    vulkan, found = instance(), []
    for handle in vulkan.listing("EnumeratePhysicalDevices", "PhysicalDevice", vulkan.owner):
        properties = struct("PhysicalDeviceProperties")
        vulkan.GetPhysicalDeviceProperties(handle, properties)
        if properties.apiVersion >= _VULKAN_1_1 and _compute_family(handle) is not None:
            found.append((_adapter(handle, properties), (properties.vendorID, properties.deviceID), _demerit(handle)))
    best = {model: min(demerit for _, other, demerit in found if other == model) for _, model, _ in found}
    return [adapter for adapter, *_ in sorted(found, key=lambda entry: entry[2] - best[entry[1]])]


class PhysicalDevice:
    """`hidden` names extensions to do without, so that the paths for poorer drivers can be run."""

    def __init__(self, handle: int, hidden: frozenset[str] = frozenset()) -> None:
        self.handle = handle
        self.family = _compute_family(handle)
        self.extensions = extensions_of(instance(), "Device", handle) - hidden
        self.memory = struct("PhysicalDeviceMemoryProperties")
        instance().GetPhysicalDeviceMemoryProperties(handle, self.memory)
        self._core = struct("PhysicalDeviceFeatures2")
        instance().GetPhysicalDeviceFeatures2(handle, self._core)
        self._optional = [
            name for name, needs in _NEEDS.items() if all(self._has(s, *need) for s, need in needs.items())
        ]

        whole = self._properties("Properties2")
        properties, limits = whole.properties, whole.properties.limits
        adapter = _adapter(handle, properties)
        self.is_software, self.is_discrete = adapter.rank == SOFTWARE, adapter.rank == DISCRETE
        self.tick_nanoseconds: float = limits.timestampPeriod
        self.tick_bits: int = _families(handle)[self.family or 0].timestampValidBits  # 0 where there is no clock
        planes = self._properties("SubgroupProperties")
        fragments = self._fragment_shapes(VK.COMPONENT_TYPE_FLOAT16_KHR) if _has_plane_operations(planes) else ()
        if not fragments and "bf16_fragments" in self._optional:
            self._optional.remove("bf16_fragments")
        has_bf16 = "bf16_fragments" in self._optional
        bf16_fragments = self._fragment_shapes(VK.COMPONENT_TYPE_BFLOAT16_KHR) if has_bf16 else ()
        flags = {
            "f16": "f16" in self._optional,
            "i64": self._core.features.shaderInt64,
            "f64": self._core.features.shaderFloat64 and self._core.features.shaderInt64,
            "planes": _has_plane_operations(planes),
            "fragments": fragments,
            "bf16_fragments": bf16_fragments,
            "float_atomics": "float_atomics" in self._optional,
        }
        features = tuple(name for name, present in flags.items() if present)
        units = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        # Without size control, the specification fixes planes at the size that the device reports.
        self.controlled_planes, plane_sizes = 0, (planes.subgroupSize, planes.subgroupSize)
        self.fills_planes = "plane_size_control" in self._optional
        if self.fills_planes:
            control = self._properties("SubgroupSizeControlProperties")
            plane_sizes = control.minSubgroupSize, control.maxSubgroupSize
            if control.requiredSubgroupSizeStages & VK.SHADER_STAGE_COMPUTE_BIT:
                self.controlled_planes = control.maxComputeWorkgroupSubgroups
        largest = min(limits.maxStorageBufferRange, self._properties("Maintenance3Properties").maxMemoryAllocationSize)
        if "VK_KHR_maintenance4" in self.extensions:
            largest = min(largest, self._properties("Maintenance4Properties").maxBufferSize)
        self.max_allocations: int = limits.maxMemoryAllocationCount
        buffers = min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers)
        if "VK_KHR_portability_subset" in self.extensions:
            buffers = min(buffers, _PORTABILITY_BINDINGS)
        extras = tuple(words for name, words in _RAW_EXTRAS.items() if name in self._optional)
        self.raw_limits = RawLimits(tuple(limits.maxComputeWorkGroupSize), extras)
        hardware = self._hardware(adapter, properties, plane_sizes)
        plane_size = best_plane_size(hardware, planes.subgroupSize)
        if units > plane_size * self.controlled_planes:  # a size must hold for every cube
            plane_size = planes.subgroupSize
        self.limits = Limits(
            max_units=units,
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_buffers=min(_MAX_BINDINGS, buffers),
            max_array_bytes=largest // GRANULE * GRANULE,
            plane_size=plane_size if flags["planes"] else None,
            fragments=fragments,
            hardware=hardware,
            bf16_fragments=bf16_fragments,
            has_integer_dots="integer_dots" in self._optional and bool(self._reported(*_QUICK_DOTS)),
        )
        push_bytes = min(256, limits.maxPushConstantsSize)
        version = (
            properties.driverVersion >> 22,
            properties.driverVersion >> 12 & 0x3FF,
            properties.driverVersion & 0xFFF,
        )
        is_strict, is_nvidia = self._has_strict_floats(features), hardware.vendor == "NVIDIA"
        self.target = Target(
            "spirv",
            features,
            min(256, units),
            push_bytes,
            strict_floats=is_strict,
            has_slow_rounding_mode=is_nvidia and self._rounds_f32_apart(),
            has_accurate_exp2=is_nvidia and is_strict,
            has_loop_faults=has_loop_faults(adapter.name, version),
            loses_loop_values=loses_loop_values(adapter.name, version),
            miscompiles_signed_max=miscompiles_signed_max(adapter.name, version),
        )
        uuid = bytes(properties.pipelineCacheUUID).hex()
        self.identity = f"vulkan {properties.vendorID:x} {properties.deviceID:x} {properties.driverVersion:x} {uuid}"

    def _hardware(self, adapter: Adapter, properties: Any, plane_sizes: tuple[int, int]) -> Hardware:
        api, driver = properties.apiVersion, f"driver {properties.driverVersion:#x}"
        if "VK_KHR_driver_properties" in self.extensions:
            named = self._properties("DriverProperties")
            driver = b" ".join(map(ffi.string, (named.driverName, named.driverInfo))).decode(errors="replace")
        driver += f", Vulkan {api >> 22}.{api >> 12 & 0x3FF}.{api & 0xFFF}"
        cores = max(self._reported(*count) for count in _CORE_COUNTS)
        registers = self._reported("VK_AMD_shader_core_properties", "ShaderCorePropertiesAMD", "maxVgprAllocation")
        return identify(adapter, driver, properties.vendorID, cores, registers, plane_sizes)

    def _reported(self, extension: str, structure: str, field: str) -> int:
        return getattr(self._properties(structure), field) if extension in self.extensions else 0

    def _properties(self, name: str) -> Any:
        return _properties_of(self.handle, name)

    def _has(self, structure: str, extension: str | None, flags: tuple[str, ...]) -> bool:
        if extension is not None and extension not in self.extensions:
            return False
        features = struct(f"PhysicalDevice{structure}")
        instance().GetPhysicalDeviceFeatures2(self.handle, chain(struct("PhysicalDeviceFeatures2"), features))
        return all(getattr(features, flag) for flag in flags)

    def _has_strict_floats(self, features: tuple[str, ...]) -> bool:
        if "VK_KHR_shader_float_controls" not in self.extensions:
            return False
        controls = self._properties("FloatControlsProperties")
        widths = [width for width in (16, 32, 64) if width == 32 or f"f{width}" in features]
        modes = ("SignedZeroInfNanPreserve", "RoundingModeRTE")
        return all(getattr(controls, f"shader{mode}Float{width}") for mode in modes for width in widths)

    def _rounds_f32_apart(self) -> bool:
        """Whether f32 may have another rounding mode than the other widths."""
        independence = self._reported(
            "VK_KHR_shader_float_controls", "FloatControlsProperties", "roundingModeIndependence"
        )
        return independence != VK.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE

    def _fragment_shapes(self, operands: int) -> tuple[FragmentShape, ...]:
        # Before SPIR-V 1.6, a pipeline with fragments must ask for full planes.
        if not {"fragments", "f16", "plane_size_control"} <= set(self._optional):
            return ()
        offers = instance().listing(
            "GetPhysicalDeviceCooperativeMatrixPropertiesKHR",
            "CooperativeMatrixPropertiesKHR",
            self.handle,
            sType=VK.STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        totals = {VK.COMPONENT_TYPE_FLOAT16_KHR: "f16", VK.COMPONENT_TYPE_FLOAT32_KHR: "f32"}
        return tuple(
            FragmentShape(offer.MSize, offer.NSize, offer.KSize, totals[offer.CType])
            for offer in offers
            if offer.AType == offer.BType == operands
            and offer.CType == offer.ResultType
            and offer.CType in totals
            and offer.scope == VK.SCOPE_SUBGROUP_KHR
            and not offer.saturatingAccumulation
        )

    def open(self) -> Functions:
        """A logical device. Robust buffer access stays off: checked kernels guard themselves."""
        wanted: set[str | None] = set(_PLAIN_EXTENSIONS)
        enabled: dict[str, dict[str, int]] = {}  # a structure may come only once in the chain
        for name in self._optional:
            for structure, (extension, flags) in _NEEDS[name].items():
                wanted.add(extension)
                enabled.setdefault(structure, {}).update(dict.fromkeys(flags, 1))
        extensions = sorted(self.extensions.intersection(wanted))
        core = {flag: getattr(self._core.features, flag) for flag in ("shaderInt64", "shaderFloat64")}
        features = [struct("PhysicalDeviceFeatures2", features=core)]
        features += [struct(f"PhysicalDevice{name}", **flags) for name, flags in enabled.items()]
        queue = struct(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=ffi.new("float *", 1.0),
        )
        info = struct(
            "DeviceCreateInfo",
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        handle = ffi.new("VkDevice *")
        instance().CreateDevice(self.handle, chain(info, *features), NULL, handle)
        return Functions(instance().GetDeviceProcAddr, handle[0])


def _has_plane_operations(properties: Any) -> bool:
    kinds = ("BASIC", "VOTE", "ARITHMETIC", "BALLOT", "SHUFFLE")
    needed = sum(getattr(VK, f"SUBGROUP_FEATURE_{kind}_BIT") for kind in kinds)
    return bool(
        properties.supportedStages & VK.SHADER_STAGE_COMPUTE_BIT and properties.supportedOperations & needed == needed
    )
