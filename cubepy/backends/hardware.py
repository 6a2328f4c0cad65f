"""Fills the hardware record: from what a driver reports, and else from the GPU's name, its vendor and its kind."""

from __future__ import annotations

import re
from typing import NamedTuple

from cubepy.backends.driver import DISCRETE, HOST, SOFTWARE, Adapter, Hardware


class _Vendor(NamedTuple):
    """The defaults are those of a modest GPU of the vendor's. None of them was measured."""

    name: str
    pci_id: int | None
    integrated_cores: int
    discrete_cores: int
    registers: int
    plane_sizes: tuple[int, int]


_NVIDIA = _Vendor("NVIDIA", 0x10DE, 8, 28, 255, (32, 32))
_VENDORS = (
    _NVIDIA,
    _Vendor("AMD", 0x1002, 6, 28, 256, (32, 64)),
    _Vendor("Intel", 0x8086, 4, 16, 128, (8, 32)),
    _Vendor("Apple", 0x106B, 8, 8, 128, (32, 32)),
    _Vendor("Qualcomm", 0x5143, 4, 4, 128, (64, 128)),
    _Vendor("Arm", 0x13B5, 4, 4, 64, (4, 16)),
)
_UNKNOWN = _Vendor("", None, 4, 16, 128, (4, 128))

# No API reports bandwidth. A card's grows with its cores, and an integrated GPU has that of the host's memory.
_BANDWIDTH_PER_CORE, _HOST_BANDWIDTH = 8, 50
# The family, cores and bandwidth of the GPUs that the heuristics were fitted to. The first match counts.
_MODELS = {"H100 PCIe": ("Hopper", 114, 2000), "H100": ("Hopper", 132, 3350), "H200": ("Hopper", 132, 4800)}
_FAMILY_IN_NAME = re.compile(r"Adreno\D*\d+|Mali-[GT]\d+|Apple [AM]\d+")
_FAMILY_BY_SMALLEST_PLANE = {("AMD", 64): "GCN", ("AMD", 32): "RDNA", ("Intel", 8): "Xe", ("Intel", 16): "Xe2"}
# AMD's own drivers offer fragments on every GPU. These are the names of RDNA3 and later, which have units for them.
_AMD_WITH_MATRIX_UNITS = re.compile(r"RADV|(RX |PRO [WR])[79]\d{3}|Radeon\D*([78][4-9]0M|80\d0S)", re.IGNORECASE)
_INTEL_PLANE_SIZE = 16


def identify(
    adapter: Adapter,
    driver: str,
    vendor_id: int = 0,
    cores: int = 0,
    registers: int = 0,
    plane_sizes: tuple[int, int] | None = None,
) -> Hardware:
    """Leave out what the API does not report."""
    vendor = next((each for each in _VENDORS if each.pci_id == vendor_id or each.name in adapter.name), _UNKNOWN)
    if adapter.rank in (HOST, SOFTWARE):
        # These serve to test what a GPU will run, so they are given the kernels of a large one.
        family, registers, (_, usual_cores, bandwidth) = "software", _NVIDIA.registers, _MODELS["H100"]
    elif model := next((facts for name, facts in _MODELS.items() if name in adapter.name), None):
        family, usual_cores, bandwidth = model
    else:
        family = _family(adapter.name, vendor.name, plane_sizes)
        usual_cores = vendor.discrete_cores if adapter.rank == DISCRETE else vendor.integrated_cores
        bandwidth = (cores or usual_cores) * _BANDWIDTH_PER_CORE if adapter.rank == DISCRETE else _HOST_BANDWIDTH
    is_older_amd = vendor.name == "AMD" and not _AMD_WITH_MATRIX_UNITS.search(f"{adapter.name} {driver}")
    return Hardware(
        vendor.name,
        family,
        driver,
        cores or usual_cores,
        bandwidth,
        registers or vendor.registers,
        plane_sizes or vendor.plane_sizes,
        has_matrix_units=not (is_older_amd or family == "Xe" or vendor.name == "Qualcomm"),
    )


def lacks_measured_defaults(hardware: Hardware) -> bool:
    """Whether it is a real GPU unlike those that the heuristics were fitted to. A profile's record has no driver."""
    return bool(hardware.driver) and hardware.family not in ("software", *(facts[0] for facts in _MODELS.values()))


def best_plane_size(hardware: Hardware, usual: int) -> int:
    """Of those that a driver can be asked for. Intel's units share out a plane's registers, and 32 get too few."""
    smallest, largest = hardware.plane_sizes
    return _INTEL_PLANE_SIZE if hardware.vendor == "Intel" and smallest <= _INTEL_PLANE_SIZE <= largest else usual


def _family(name: str, vendor: str, plane_sizes: tuple[int, int] | None) -> str:
    if found := _FAMILY_IN_NAME.search(name):
        return found.group().replace(" (TM)", "")
    return _FAMILY_BY_SMALLEST_PLANE.get((vendor, plane_sizes[0]), "") if plane_sizes else ""
