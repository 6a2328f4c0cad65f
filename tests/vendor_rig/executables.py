"""Asks a driver what it made of a kernel, through VK_KHR_pipeline_executable_properties.

cubepy declares none of that extension, so its structures are here, in ctypes.
"""

import ctypes
from ctypes import c_char, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from cubepy.backends.vulkan.api import ffi, strings
from cubepy.backends.vulkan.loader import instance
from cubepy.backends.vulkan.physical import PhysicalDevice

_EXTENSION = "VK_KHR_pipeline_executable_properties"
_FIRST_TYPE = 1000269000
_CAPTURE_FLAGS = 0x40 | 0x80  # statistics, and internal representations
_FORMATS = (c_uint32, ctypes.c_int64, c_uint64, ctypes.c_double)


def _structure(number, **fields):
    class Structure(ctypes.Structure):
        _fields_ = [("sType", c_uint32), ("pNext", c_void_p), *fields.items()]

        def __init__(self, **values):
            super().__init__(_FIRST_TYPE + number, **values)

    return Structure


_NAMED = {"name": c_char * 256, "description": c_char * 256}
_Features = _structure(0, enabled=c_uint32)
_PipelineInfo = _structure(1, pipeline=c_uint64)
_Properties = _structure(2, stages=c_uint32, **_NAMED, plane_size=c_uint32)
_ExecutableInfo = _structure(3, pipeline=c_uint64, index=c_uint32)
_Statistic = _structure(4, **_NAMED, format=c_uint32, value=c_uint64)
_Representation = _structure(5, **_NAMED, is_text=c_uint32, size=c_size_t, data=c_void_p)


class Executable(NamedTuple):
    plane_size: int
    statistics: dict[str, float]
    listings: dict[str, str]


def _address(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def enable_capture():
    """From now on, each device that is opened keeps the statistics and listings of its pipelines."""
    create_device, open_device = instance().CreateDevice, PhysicalDevice.open

    def create_with_extension(physical, info, *rest):
        names = [ffi.string(info.ppEnabledExtensionNames[k]).decode() for k in range(info.enabledExtensionCount)]
        extended, features = strings([*names, _EXTENSION]), _Features(pNext=_address(info.pNext), enabled=1)
        info.ppEnabledExtensionNames, info.enabledExtensionCount = extended, len(names) + 1
        info.pNext = ffi.cast("void *", ctypes.addressof(features))
        return create_device(physical, info, *rest)

    def open_capturing(physical):
        device = open_device(physical)
        create_pipelines = device.CreateComputePipelines

        def create_captured(owner, cache, count, info, *rest):
            info.flags |= _CAPTURE_FLAGS
            return create_pipelines(owner, cache, count, info, *rest)

        device.CreateComputePipelines = create_captured
        return device

    instance().CreateDevice, PhysicalDevice.open = create_with_extension, open_capturing


def _query(device, what, info, item):
    address = _address(device._find(device.owner, f"vkGetPipelineExecutable{what}KHR".encode()))
    function, count = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 4)(address), c_uint32()

    def call(items):
        result = function(_address(device.owner), ctypes.byref(info), ctypes.byref(count), items)
        assert result == 0, f"vkGetPipelineExecutable{what}KHR gave {result}"  # VK_INCOMPLETE would cut a listing
        return items

    call(None)
    return call((item * count.value)(*(item() for _ in range(count.value)))), call


def executable_of(device, pipeline):
    (properties,), _ = _query(device, "Properties", _PipelineInfo(pipeline=pipeline), _Properties)
    info = _ExecutableInfo(pipeline=pipeline)
    statistics, _ = _query(device, "Statistics", info, _Statistic)
    listings, fill = _query(device, "InternalRepresentations", info, _Representation)
    texts = [ctypes.create_string_buffer(listing.size + 1) for listing in listings]
    for listing, text in zip(listings, texts, strict=True):
        listing.data = ctypes.addressof(text)
    fill(listings)
    return Executable(
        properties.plane_size,
        {each.name.decode(): _FORMATS[each.format].from_buffer(c_uint64(each.value)).value for each in statistics},
        {each.name.decode(): text.value.decode(errors="replace") for each, text in zip(listings, texts, strict=True)},
    )
