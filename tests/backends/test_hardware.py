"""The hardware record holds what a driver reports, and defaults for the rest."""

import pytest

import cubepy as cb
from cubepy.backends.driver import DISCRETE, INTEGRATED, Adapter
from cubepy.backends.hardware import identify
from cubepy.backends.vulkan import api, physical


@pytest.fixture
def posing(vulkan, monkeypatch):
    """The record of a Vulkan card with that name and vendor, and with further extensions that report `values`."""
    real_properties, real_extensions = physical.PhysicalDevice._properties, physical.extensions_of
    vendors = ("NV", "AMD", "ARM")

    def record(name, vendor_id, extensions, **values):
        def properties(self, structure):
            if structure.endswith(vendors):
                found = api.struct(f"PhysicalDevice{structure}")
            else:
                found = real_properties(self, structure)
            if structure == "Properties2":
                found.properties.deviceName, found.properties.vendorID = name.encode(), vendor_id
                found.properties.deviceType = api.VK.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
            for field in filter(lambda field: hasattr(found, field), values):
                setattr(found, field, values[field])
            return found

        def offered(*given):
            return {each for each in real_extensions(*given) if each.split("_")[1] not in vendors} | set(extensions)

        monkeypatch.setattr(physical.PhysicalDevice, "_properties", properties)
        monkeypatch.setattr(physical, "extensions_of", offered)
        return physical.PhysicalDevice(vulkan._queue.driver._physical.handle).limits.hardware

    return record


def test_each_vendors_count_of_cores_is_read(posing):
    nvidia = posing("GeForce RTX 4070", 0x10DE, ["VK_NV_shader_sm_builtins"], shaderSMCount=46)
    arm = posing("Mali-G715", 0x13B5, ["VK_ARM_shader_core_builtins"], shaderCoreCount=7)
    extensions = "VK_AMD_shader_core_properties", "VK_AMD_shader_core_properties2"
    planes = {"subgroupSize": 64, "minSubgroupSize": 64, "maxSubgroupSize": 64}
    amd = posing("Radeon RX 580", 0x1002, extensions, activeComputeUnitCount=36, maxVgprAllocation=200, **planes)
    assert [(each.vendor, each.cores) for each in (nvidia, arm, amd)] == [("NVIDIA", 46), ("Arm", 7), ("AMD", 36)]
    assert (arm.family, amd.family, amd.registers, amd.plane_sizes) == ("Mali-G715", "GCN", 200, (64, 64))


def test_a_structure_is_not_read_without_its_extension(posing):
    assert posing("GeForce RTX 4070", 0x10DE, [], shaderSMCount=46).cores == 28


@pytest.mark.parametrize(
    ("name", "rank", "vendor_id", "expected"),
    [
        ("NVIDIA H100 80GB HBM3 on Vulkan", DISCRETE, 0x10DE, ("NVIDIA", "Hopper", 132)),
        ("NVIDIA H100 PCIe on Vulkan", DISCRETE, 0x10DE, ("NVIDIA", "Hopper", 114)),
        ("Apple M2 Pro on Metal", INTEGRATED, 0, ("Apple", "Apple M2", 8)),
        ("Turnip Adreno (TM) 740", INTEGRATED, 0x5143, ("Qualcomm", "Adreno 740", 4)),
        ("Radeon 780M", INTEGRATED, 0x1002, ("AMD", "", 6)),
        ("", DISCRETE, 0, ("", "", 16)),
    ],
)
def test_an_api_that_tells_only_a_name(name, rank, vendor_id, expected):
    found = identify(Adapter(name, rank), "", vendor_id)
    assert (found.vendor, found.family, found.cores) == expected


def test_every_device_has_a_record_that_agrees_with_its_limits(device):
    smallest, largest = device.limits.hardware.plane_sizes
    assert smallest <= (device.limits.plane_size or smallest) <= largest
    assert device.limits.hardware.driver


def test_the_mobile_profile_describes_a_phone():
    assert cb.device("cpu", profile="mobile").limits.hardware.cores == 8
