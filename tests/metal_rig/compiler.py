"""Compiles MSL text, unedited, for this processor, and runs dispatches of it."""

import _ctypes
import atexit
import ctypes
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from cubepy import DeviceError
from tests.metal_rig import rules
from tests.metal_rig.rules import Rejected

_HERE = Path(__file__).parent
_CLOSE = getattr(_ctypes, "dlclose", None)  # Windows has none, and never runs the rig
# Generic pointers stay, because clang cannot copy a struct without them; rules.py refuses them in the text.
_NOT_IN_MSL = (
    "cl_khr_fp64",
    "__opencl_c_fp64",
    "__opencl_c_program_scope_global_variables",
    "__opencl_c_pipes",
    "__opencl_c_device_enqueue",
)
_UNDEFINED = "signed-integer-overflow,integer-divide-by-zero,array-bounds"
_FLAGS = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-cl-single-precision-constant"),
    *("-Xclang", "-cl-ext=" + ",".join(f"-{feature}" for feature in _NOT_IN_MSL)),
    *("-Xclang", f"-fsanitize={_UNDEFINED}"),
    *("-march=native", "-fPIC", "-fvisibility=hidden", "-fno-asynchronous-unwind-tables"),
    *("-Werror=pre-c++17-compat", "-Werror=return-type", "-Wno-unknown-attributes"),
]
_SAFE_MATH = ("-O0", "-ffp-contract=on")  # optimising would take longer than running
# Only the optimiser uses what fast math allows. A GPU's units are scalar, and its `sqrt` is not x86's estimate.
_FAST_MATH = ("-O2", "-ffast-math", "-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-mrecip=none")
_PRECOMPILE = ("-Wno-pre-c++17-compat", "-S", "-Xclang", "-emit-pch")
_SCHEDULER_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-shared", "-fPIC")  # a fortified longjmp refuses to change stacks
# Shared memory is the library's only zero-initialised data.
_HARNESS = """\
#include "{source}"
struct __rig_position {{ uint unit[3], cube[3], units[3], cubes[3], index; }};
extern "C" __attribute__((visibility("default")))
void __rig_entry(const device ulong* __buffers, const device __rig_position* __at) {{ ::{name}({arguments}); }}
extern "C" __attribute__((visibility("default"))) void __rig_sizes(device ulong* __sizes) {{ {sizes} }}
"""
_LAYOUT = """\
SECTIONS {
    . = SIZEOF_HEADERS;
    .text : { *(.text .text.*) }
    . = ALIGN(CONSTANT(MAXPAGESIZE));
    .data : { *(.data .data.*) }
    .bss : ALIGN(64) { __rig_shared = .; *(.bss .bss.* COMMON) __rig_shared_end = .; }
}
"""
_lock = threading.Lock()  # the scheduler has one set of fibers
_numbers = itertools.count()


class Fault(Exception):
    """A running kernel did something that Metal leaves undefined."""


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(ctypes.c_uint64)),
        ("units", ctypes.c_uint32 * 3),
        ("cubes", ctypes.c_uint32 * 3),
        ("shared", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_uint64),
        ("loop_ends", ctypes.POINTER(ctypes.c_int)),
        ("waits", ctypes.c_int),
    )


def _run(error, *command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise error(result.stderr)


class _Toolchain:
    def __init__(self):
        self.clang, self.linker = shutil.which("clang"), shutil.which("ld")
        if sys.platform != "linux" or self.clang is None or self.linker is None:
            raise DeviceError("the MSL rig needs Linux, clang and ld")
        self.folder, owner = Path(tempfile.mkdtemp(prefix="cubepy-msl-")), os.getpid()
        atexit.register(lambda: os.getpid() == owner and shutil.rmtree(self.folder, ignore_errors=True))
        (self.folder / "layout.ld").write_text(_LAYOUT)
        scheduler = self.folder / "scheduler.so"
        _run(DeviceError, self.clang, *_SCHEDULER_FLAGS, _HERE / "scheduler.c", "-lm", "-o", scheduler)
        self.run = ctypes.CDLL(scheduler, ctypes.RTLD_GLOBAL)["__rig_run"]
        self.run.restype = ctypes.c_char_p
        # Through a file that includes it, or its `#pragma once` would not count.
        prefix = self.folder / "prefix.h"
        shutil.copy(_HERE / "metal_stdlib", self.folder)  # or a checkout during the run would make it stale
        (self.folder / "simd").mkdir()
        for name in (prefix.name, "metal_atomic", "simd/simd.h"):  # spirv-cross includes the last two
            (self.folder / name).write_text("#include <metal_stdlib>\n")
        self.flags = {}  # by whether math is fast
        for fast_math, mode in enumerate((_SAFE_MATH, _FAST_MATH)):
            flags, header = [*_FLAGS, *mode, f"-I{self.folder}"], self.folder / f"prefix-{fast_math}.pch"
            _run(DeviceError, self.clang, *flags, *_PRECOMPILE, prefix, "-o", header)
            self.flags[fast_math] = [*flags, "-include-pch", header]

    def build(self, source, harness, fast_math):
        stem = self.folder / f"{os.getpid()}-{next(_numbers)}"
        text, main, code, library = files = [stem.with_suffix(suffix) for suffix in (".metal", ".cpp", ".o", ".so")]
        try:
            text.write_text(source)
            main.write_text(harness(text))
            _run(Rejected, self.clang, *self.flags[fast_math], "-c", main, "-o", code)
            _run(Rejected, self.linker, "-shared", "-Bsymbolic", "-T", self.folder / "layout.ld", code, "-o", library)
            return ctypes.CDLL(library)
        finally:
            for file in files:
                file.unlink(missing_ok=True)


toolchain = functools.cache(_Toolchain)


def _value(argument):
    """The harness's expression for one of the kernel's arguments."""
    if argument.slot is not None:
        return f"{'*' * argument.type.endswith('&')}({argument.type[:-1]}*)__buffers[{argument.slot}]"
    if argument.attribute in rules.SCALAR_INPUTS:
        return f"__at->{rules.SCALAR_INPUTS[argument.attribute]}"
    axes = range(int(argument.type.removeprefix("uint") or 1))
    return f"{argument.type}({', '.join('__at->' + rules.VECTOR_INPUTS[argument.attribute].format(k) for k in axes)})"


def _address(library, symbol):
    return ctypes.cast(library[symbol], ctypes.c_void_p).value


class Function:
    """The one kernel function of some MSL source."""

    _library = None

    def __init__(self, source, fast_math=False):
        code = rules.without_comments(source)
        self.signature = signature = rules.check(code)
        buffers = [argument for argument in signature.arguments if argument.slot is not None]
        fields = {
            "name": signature.name,
            "arguments": ", ".join(map(_value, signature.arguments)),
            "sizes": " ".join(f"__sizes[{b.slot}] = sizeof({b.type[:-1]});" for b in buffers),
        }
        self._library = library = toolchain().build(
            source, lambda path: _HARNESS.format(source=path, **fields), fast_math
        )
        sizes = (ctypes.c_uint64 * rules.BUFFER_SLOTS)()
        library["__rig_sizes"](sizes)
        self.least_bytes = {buffer.slot: sizes[buffer.slot] for buffer in buffers}
        self.writable = [buffer.slot for buffer in buffers if "const" not in buffer.type.rpartition(" ")[0]]
        shared = _address(library, "__rig_shared")
        self.shared_bytes = _address(library, "__rig_shared_end") - shared
        self._work = _Dispatch(_address(library, "__rig_entry"), shared=shared, shared_bytes=self.shared_bytes)
        self._work.waits = bool(re.search(r"\b(simd_|simdgroup_|threadgroup_barrier)", code))
        if re.search(r"\b(simd_|simdgroup_[lsm])", code):
            ends = rules.loop_ends(code)
            self._work.loop_ends = (ctypes.c_int * len(ends))(*ends)

    def __del__(self, close=_CLOSE):
        if self._library is not None:  # a process can map only so many
            close(self._library._handle)

    def dispatch(self, buffers, cubes, units):
        """`buffers` holds an array for each slot."""
        addresses = (ctypes.c_uint64 * rules.BUFFER_SLOTS)()
        for slot, least in self.least_bytes.items():
            if slot not in buffers or buffers[slot].nbytes < least:
                raise Fault(f"buffer {slot} is missing, or shorter than its type")
            addresses[slot] = buffers[slot].ctypes.data
        bound = [addresses[slot] for slot in self.least_bytes]
        if any(bound.count(addresses[slot]) > 1 for slot in self.writable):
            raise Fault("two buffer arguments alias, and one may be written")
        with _lock:
            self._work.buffers, self._work.cubes[:], self._work.units[:] = addresses, cubes, units
            if message := toolchain().run(ctypes.byref(self._work)):
                raise Fault(message.decode())
