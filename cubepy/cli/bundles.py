"""`cubepy inspect`, `run` and `bench`: what can be done with a bundle."""

from __future__ import annotations

import argparse
import collections
import io
import statistics
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cubepy.cli import arrays
from cubepy.cli.terminal import shown, shown_lines
from cubepy.errors import ArgumentError
from cubepy.runtime.profiling.profiler import profile

_BENCH_SECONDS, _FEWEST_RUNS = 1.0, 3


def add_to(commands: Any) -> None:
    def add(name: str, run: Any, purpose: str) -> Any:
        parser = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        parser.set_defaults(run=run)
        parser.add_argument("bundle", type=Path, metavar="BUNDLE")
        if run is not _inspect:
            parser.add_argument("inputs", nargs="*", metavar="INPUT", help=arrays.HELP)
            parser.add_argument("--device", help="such as vulkan:1")
        return parser.add_argument

    option = add("inspect", _inspect, "check a bundle, and say what it holds")
    option("--code", choices=("wgsl", "msl"), help="print its kernels in this language instead")
    option = add("run", _run, "run a bundle")
    option("--output", "-o", type=Path, metavar="FILE", help="a .npy file for one output, or a .npz file for all")
    option = add("bench", _bench, "time a bundle, on made-up inputs if none are given")
    option("--kernels", action="store_true", help="also show each kernel's time")


def _inspect(options: argparse.Namespace) -> None:
    from cubepy.deploy.bundle import read
    from cubepy.deploy.work import WORK_NOTE

    contents = read(options.bundle)
    if options.code:
        for number, kernel in enumerate(contents.kernels):
            code = (
                kernel.codes[options.code].inflated().decode(errors="replace") if options.code in kernel.codes else ""
            )
            print(f"// kernel {number}: {shown(kernel.name)}", shown_lines(code), sep="\n")
        return
    first, stored = contents.variants[0], sum(len(buffer.data) for buffer in contents.buffers)
    lines = [f"file: {options.bundle.stat().st_size:,} bytes", f"weights: {stored:,} bytes"]
    lines.append(f"peak memory: {contents.memory:,} bytes")
    lines.append(f"batch sizes: {', '.join(map(str, sorted(each.batch_size for each in contents.variants)))}")
    lines += [f"input {spec}" for spec in first.inputs] + [f"output {spec}" for spec in first.outputs]
    notes = {key: text for key, text in contents.notes.items() if key != WORK_NOTE}
    lines += [f"metadata {key}: {text[:60]}{'...' * (len(text) > 60)}" for key, text in notes.items()]
    steps = collections.Counter(dispatch.program for dispatch in first.plan.dispatches)
    lines += ["", "kernel  steps  units  shared bytes  buffers  name"]
    for number, (name, features, units, shared_bytes, _, written, *_) in enumerate(contents.kernels):
        needs = f" (needs {', '.join(features)})" * bool(features)
        lines.append(f"{number:6}  {steps[number]:5}  {units:5}  {shared_bytes:12,}  {len(written):7}  {name}{needs}")
    print(*map(shown, lines), sep="\n")


def _saved(outputs: dict[str, Any], path: Path) -> bytes:
    file = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(file, *outputs.values())
        return file.getvalue()
    with zipfile.ZipFile(file, "w") as archive:  # np.savez cannot take every name
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return file.getvalue()


def _run(options: argparse.Namespace) -> None:
    from cubepy.deploy.bundle import load
    from cubepy.nn.files import replace_file

    unnamed, named = arrays.parse(options.inputs)
    bundle = load(options.bundle, options.device)
    suffixes = (".npy", ".npz") if len(bundle.outputs) == 1 else (".npz",)
    if options.output and options.output.suffix.lower() not in suffixes:
        raise ArgumentError(
            f"the bundle has {len(bundle.outputs)} outputs, for a file that ends in {' or '.join(suffixes)}"
        )
    result = bundle(*unnamed, **named)
    values = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    outputs = {spec.name: array for spec, array in zip(bundle.outputs, values, strict=True)}
    if options.output:
        replace_file(options.output, [_saved(outputs, options.output)])
    for spec, array in zip(bundle.outputs, values, strict=True):
        print(shown(str(spec._replace(shape=array.shape))))
        if not options.output:
            print(np.array2string(array, threshold=100))


def _bench(options: argparse.Namespace) -> None:
    from cubepy.deploy.bundle import load
    from cubepy.runtime.device import device as find_device

    (unnamed, named), device = arrays.parse(options.inputs), find_device(options.device)
    start = time.perf_counter()
    bundle = load(options.bundle, device)
    loaded = time.perf_counter() - start
    unnamed = unnamed if options.inputs else [arrays.dummy(spec.dtype, spec.shape) for spec in bundle.inputs]

    def milliseconds() -> float:
        start = time.perf_counter()
        bundle(*unnamed, **named)
        return 1e3 * (time.perf_counter() - start)

    print(f"{device.kind} ({device.name}): loaded in {loaded:.2f} s, first run in {milliseconds():,.3f} ms")
    sys.stdout.flush()
    times, end = list[float](), time.perf_counter() + _BENCH_SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        times.append(milliseconds())
    spread = f"from {min(times):,.3f} to {max(times):,.3f}"
    print(f"median of {len(times):,} runs, with copies in and out: {statistics.median(times):,.3f} ms ({spread})")
    if options.kernels:
        with profile(device) as kernels:
            milliseconds()
        print(shown_lines(kernels.table(in_order=True)))
