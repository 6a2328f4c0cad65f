"""`cubepy doctor`: what a bug report needs. Each kind of device is tried in a process of its own, which may crash."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from cubepy.backends.driver import HOST, SOFTWARE
from cubepy.backends.shader import listed
from cubepy.cli import cache
from cubepy.errors import DeviceError
from cubepy.runtime import device as devices

_PACKAGES = ("numpy", "cffi", "wgpu", "safetensors", "onnx", "pyobjc-framework-Metal")
# By prefix. CUBEPY_SERVE_TOKEN is a secret, so ours are named in full.
_VARIABLES = ("CUBEPY_DEVICE", "CUBEPY_CACHE_DIR", "VK_", "WGPU_", "MESA_", "MVK_", "NVIDIA_DRIVER_CAPABILITIES")
_FOLDER = Path(__file__).parents[1]
_SECONDS, _SPEED_SECONDS = 120, 600
_MISSING, _FAILED = 3, 4  # a child's exit statuses
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from cubepy.cli import doctor; "
_CHILD += "sys.exit(doctor.examine(*sys.argv[1].split()))"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="list and test the devices",
        description="List the devices with their features and limits, test each, and say what is missing.",
    )
    parser.add_argument("--kind", action="append", choices=devices.KINDS, help="only this kind of device")
    parser.add_argument("--speed", action="store_true", help="also time each GPU, untuned and tuned")
    parser.set_defaults(run=_run)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _print_setting() -> None:
    print(f"cubepy {sys.modules['cubepy'].__version__}, in {_FOLDER}")
    print(f"{platform.python_implementation()} {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        print(f"{name}={os.environ[name]}")
    print("cache:", "; ".join(cache.summary()), flush=True)


def _print_device(device: devices.Device) -> None:
    limits, hardware = device.limits, device.limits.hardware
    for label, text in {
        "hardware": f"{hardware.vendor} {hardware.family}".strip(),
        "driver": hardware.driver,
        "kernels chosen for": f"{hardware.cores} cores, {hardware.bandwidth:,} GB/s, {hardware.registers} registers "
        f"a unit, planes of {' to '.join(map(str, sorted(set(hardware.plane_sizes))))}",
        "features": ", ".join(sorted(device.features)) or "none",
        "limits": f"{limits.max_units:,} units, {limits.max_shared_bytes >> 10} KiB of shared memory, "
        f"{limits.max_buffers} buffers, {limits.max_array_bytes >> 20:,} MiB in an array",
        "planes": limits.plane_size and f"{limits.plane_size} units",
        "fragments": listed(limits.fragments),
        "bf16 fragments": listed(limits.bf16_fragments),
    }.items():
        if text:
            print(f"  {label}: {text}")


def _passes(device: devices.Device) -> bool:
    from cubepy.cli.self_test import CHECKS

    failures, start = 0, time.perf_counter()
    for name, check in CHECKS.items():
        try:
            with device:
                check()
        except Exception as error:
            failures += 1
            print(f"  FAILED {name}: {type(error).__name__}: {error}")
    if not failures:
        print(f"  self-test: passed in {time.perf_counter() - start:.1f} s ({', '.join(CHECKS)})")
    return not failures


def examine(kind: str, *extras: str) -> int:
    """In the child. The kind "default" only tells which device that is."""
    try:
        if kind == "default":
            print(f"default: {(chosen := devices.current_device()).kind} ({chosen.name})")
            return 0
        adapters = devices.adapters_of(kind)
        if not adapters:
            devices.device(kind)  # which raises, with what to install
    except DeviceError as error:
        print(f"{kind}: {error}")
        return _FAILED if kind == "default" else _MISSING
    status = 0
    for number, adapter in enumerate(adapters):
        is_software = adapter.rank == SOFTWARE
        print(f"{kind}:{number} is {adapter.name}{', a software driver, used only when named' * is_software}")
        try:
            device = devices.device(f"{kind}:{number}")
        except DeviceError as error:
            print(f"  FAILED to open: {error}")
            status = _FAILED
        else:
            _print_device(device)
            if not _passes(device):
                status = _FAILED
            elif "speed" in extras and adapter.rank in (HOST, SOFTWARE):
                print("  not timed, since it is no hardware GPU")
            elif "speed" in extras:
                from cubepy.cli import speed

                speed.print_table(device)
    return status


def _examine_apart(kind: str, speed_cache: str | None) -> int:
    command = [sys.executable, "-u", "-c", _CHILD, kind + " speed" * bool(speed_cache), *sys.path]
    settings = {**os.environ, "PYTHONIOENCODING": "utf-8"} | ({"CUBEPY_CACHE_DIR": speed_cache} if speed_cache else {})
    seconds = _SPEED_SECONDS if speed_cache else _SECONDS
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=settings) as child:
        try:
            outputs, fate = child.communicate(timeout=seconds), ""
        except subprocess.TimeoutExpired:
            child.kill()
            outputs, fate = child.communicate(), f"gave no answer in {seconds} s"
    said, complaints = (output.decode(errors="replace").strip() for output in outputs)
    status = child.returncode
    print(f"\n{said or f'{kind}:'}")
    if status not in (0, _MISSING, _FAILED):
        fate = fate or f"crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
        print(f"  FAILED: the process {fate}. Reinstall the GPU's driver, or avoid it with CUBEPY_DEVICE.")
    if complaints:
        print(textwrap.indent("\n".join(complaints.splitlines()[-20:]), "  | "))
    sys.stdout.flush()
    return status


def _run(options: argparse.Namespace) -> int:
    _print_setting()
    kinds = options.kind or [*(k for k in devices.KINDS if k != "metal" or sys.platform == "darwin"), "default"]
    # In an empty cache nothing is tuned yet.
    with tempfile.TemporaryDirectory() if options.speed else contextlib.nullcontext() as speed_cache:
        statuses = {_examine_apart(kind, speed_cache) for kind in dict.fromkeys(kinds)}
    return 0 if statuses <= ({0} if options.kind else {0, _MISSING}) else 1
