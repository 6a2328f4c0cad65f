"""Stands in for PyObjC's `Metal`, running kernels through the rig.

It asserts what Metal's validation layer would. Work runs only when it is waited for, which is as late as
Metal allows, so a host that touches a shared buffer too early gets wrong results.
"""

import contextlib
import sys
import time
import types
import weakref
from collections import deque, namedtuple

import numpy as np

from tests.metal_rig import bridge, compiler, rules
from tests.metal_rig.bridge import Object, autoreleased, selector

ENUMS = {
    "MTLCommandBufferErrorOutOfMemory": 8,
    "MTLCommandBufferErrorPageFault": 3,
    "MTLCommandBufferStatusCommitted": 2,
    "MTLCommandBufferStatusCompleted": 4,
    "MTLCommandBufferStatusError": 5,
    "MTLCommandBufferStatusNotEnqueued": 0,
    "MTLGPUFamilyApple3": 1003,
    "MTLGPUFamilyApple7": 1007,
    "MTLGPUFamilyMetal3": 5001,
    "MTLLanguageVersion3_0": 3 << 16,
    "MTLResourceStorageModeShared": 0,
}
_MTL = types.SimpleNamespace(**{name.removeprefix("MTL"): value for name, value in ENUMS.items()})
_SIZE = "{MTLSize=QQQ}"
MTLSize = namedtuple("MTLSize", "width height depth")


@contextlib.contextmanager
def installed(*devices):
    """Makes `Metal` and `objc` importable, with these GPUs."""
    metal = types.SimpleNamespace(**ENUMS, MTLCompileOptions=MTLCompileOptions, MTLCopyAllDevices=lambda: devices)
    modules = {"Metal": metal, "objc": types.SimpleNamespace(autorelease_pool=bridge.autorelease_pool)}
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


class NSError(Object):
    def __init__(self, description, code=0):
        self._description, self._code = description, code

    @selector("@")
    def localizedDescription(self):
        return self._description

    @selector("q")
    def code(self):
        return self._code


class MTLCompileOptions(Object):
    fast_math, version = True, None

    @classmethod
    def alloc(cls):
        return types.SimpleNamespace(init=cls)

    @selector("v", "Z")
    def setFastMathEnabled_(self, enabled):
        self.fast_math = enabled

    @selector("v", "Q")
    def setLanguageVersion_(self, version):
        self.version = version


class MTLDevice(Object):
    """By default, an M1."""

    def __init__(self, name="stand-in", families=("Apple3", "Apple7", "Metal3"), unified=True):
        self._name, self._unified, self._buffers = name, unified, weakref.WeakSet()
        self._families = {ENUMS[f"MTLGPUFamily{family}"] for family in families}

    @selector("@")
    def name(self):
        return self._name

    @selector("Z")
    def hasUnifiedMemory(self):
        return self._unified

    @selector("Z", "q")
    def supportsFamily_(self, family):
        return family in self._families

    @selector(_SIZE)
    def maxThreadsPerThreadgroup(self):
        return MTLSize(1024, 1024, 1024)

    @selector("Q")
    def maxThreadgroupMemoryLength(self):
        return 32 << 10

    @selector("Q")
    def maxBufferLength(self):
        return 256 << 20

    @selector("Q")
    def recommendedMaxWorkingSetSize(self):
        return 5 << 30

    @selector("Q")
    def currentAllocatedSize(self):
        return sum(buffer.bytes.size for buffer in self._buffers)

    @selector("@")
    def newCommandQueue(self):
        return MTLCommandQueue()

    @selector("@", "Q", "Q")
    def newBufferWithLength_options_(self, length, options):
        assert 0 < length <= self.maxBufferLength() and options == _MTL.ResourceStorageModeShared
        self._buffers.add(buffer := MTLBuffer(length))
        return buffer

    @selector("@", "@", "@", "o^@")
    def newLibraryWithSource_options_error_(self, source, options, _):
        assert options.version == _MTL.LanguageVersion3_0, "the rig compiles no other way"
        try:
            return MTLLibrary(compiler.Function(source, options.fast_math)), autoreleased(
                NSError("warning: unused variable")
            )
        except rules.Rejected as error:
            return None, autoreleased(NSError(str(error)))

    @selector("@", "@", "o^@")
    def newComputePipelineStateWithFunction_error_(self, function, _):
        if function.compiled.shared_bytes > self.maxThreadgroupMemoryLength():
            return None, autoreleased(NSError("threadgroup memory exceeds the maximum"))
        return MTLComputePipelineState(function.compiled), None


class MTLBuffer(Object):
    def __init__(self, length):
        self.bytes = _aligned(length)

    @selector("^v")
    def contents(self):
        def as_buffer(count):
            assert count <= self.bytes.size
            return self.bytes[:count].data

        return types.SimpleNamespace(as_buffer=as_buffer)


def _aligned(length):
    memory = np.full(length + 256, 0xFE, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:length]


class MTLFunction(Object):
    def __init__(self, compiled):
        self.compiled = compiled


class MTLLibrary(Object):
    def __init__(self, compiled):
        self._compiled = compiled

    @selector("@", "@")
    def newFunctionWithName_(self, name):
        return MTLFunction(self._compiled) if name == self._compiled.signature.name else None


class MTLComputePipelineState(Object):
    def __init__(self, compiled):
        self.compiled = compiled

    @selector("Q")
    def maxTotalThreadsPerThreadgroup(self):
        """Left to itself, Metal allows as many as its registers hold."""
        return self.compiled.signature.max_units or 384

    @selector("Q")
    def threadExecutionWidth(self):
        return 32


class MTLCommandQueue(Object):
    def __init__(self):
        self.committed = deque()

    @selector("@")
    def commandBuffer(self):
        assert len(self.committed) < 64, "Metal would block here"
        return autoreleased(MTLCommandBuffer(self))


class MTLCommandBuffer(Object):
    def __init__(self, queue):
        self._queue, self._status, self._error = queue, _MTL.CommandBufferStatusNotEnqueued, None
        self.work, self.is_encoding = [], False

    def _require_open(self):
        assert self._status == _MTL.CommandBufferStatusNotEnqueued, "it is committed already"
        assert not self.is_encoding, "an encoder is still open"

    @selector("@")
    def computeCommandEncoder(self):
        self._require_open()
        return autoreleased(MTLComputeCommandEncoder(self))

    @selector("@")
    def blitCommandEncoder(self):
        self._require_open()
        return autoreleased(MTLBlitCommandEncoder(self))

    @selector("v")
    def commit(self):
        self._require_open()
        self._status = _MTL.CommandBufferStatusCommitted
        self._queue.committed.append(self)

    @selector("v")
    def waitUntilCompleted(self):
        assert self._status != _MTL.CommandBufferStatusNotEnqueued, "Metal would wait for ever"
        while self._status == _MTL.CommandBufferStatusCommitted:
            self._queue.committed.popleft().execute()

    def execute(self):
        work, self.work, self._status = self.work, [], _MTL.CommandBufferStatusCompleted
        self._start = time.perf_counter()
        try:
            for command in work:
                command()
        except compiler.Fault as fault:
            self.fail(str(fault), _MTL.CommandBufferErrorPageFault)
        self._end = time.perf_counter()

    @selector("d")
    def GPUStartTime(self):
        return self._start

    @selector("d")
    def GPUEndTime(self):
        return self._end

    def fail(self, description, code):
        self._status, self._error = _MTL.CommandBufferStatusError, NSError(description, code)

    @selector("q")
    def status(self):
        return self._status

    @selector("@")
    def error(self):
        return self._error


class MTLCommandEncoder(Object):
    def __init__(self, commands):
        self._commands, commands.is_encoding = commands, True

    def _encode(self, command):
        assert self._commands is not None, "the encoder has ended"
        self._commands.work.append(command)

    @selector("v")
    def endEncoding(self):
        self._commands.is_encoding, self._commands = False, None


class MTLBlitCommandEncoder(MTLCommandEncoder):
    @selector("v", "@", "Q", "@", "Q", "Q")
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, start, destination, offset, size):
        assert not (start | offset | size) % 4, "macOS copies whole words"
        old, new = source.bytes[start : start + size], destination.bytes[offset : offset + size]
        assert old.size == new.size == size > 0 and not np.shares_memory(old, new)
        self._encode(lambda: np.copyto(new, old))


class MTLComputeCommandEncoder(MTLCommandEncoder):
    def __init__(self, commands):
        super().__init__(commands)
        self._state, self._slots = None, {}

    @selector("v", "@")
    def setComputePipelineState_(self, state):
        self._state = state

    @selector("v", "@", "Q", "Q")
    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert index < rules.BUFFER_SLOTS and offset % 256 == 0
        self._slots[index] = buffer.bytes[offset:]

    @selector("v", "n^v", "Q", "Q")
    def setBytes_length_atIndex_(self, data, length, index):
        assert index < rules.BUFFER_SLOTS and 0 < length == len(data) <= 4096
        self._slots[index] = _aligned(length)
        self._slots[index][:] = np.frombuffer(data, np.uint8)

    @selector("v", _SIZE, _SIZE)
    def dispatchThreadgroups_threadsPerThreadgroup_(self, cubes, units):
        assert min(*cubes, *units) > 0 and np.prod(units) <= self._state.maxTotalThreadsPerThreadgroup()
        compiled, slots = self._state.compiled, dict(self._slots)
        self._encode(lambda: compiled.dispatch(slots, cubes, units))
