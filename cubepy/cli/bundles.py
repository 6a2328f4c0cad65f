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
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.cli import arrays
from cubepy.cli.terminal import shown, shown_lines
from cubepy.errors import ArgumentError
from cubepy.runtime.profiling.profiler import profile

if TYPE_CHECKING:
    from cubepy.deploy.bundle import Bundle
    from cubepy.deploy.format.contents import Entry

_BENCH_SECONDS, _FEWEST_RUNS = 1.0, 3


def add_to(commands: Any) -> None:
    def add(name: str, run: Any, purpose: str) -> Any:
        parser = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        parser.set_defaults(run=run)
        parser.add_argument("bundle", type=Path, metavar="BUNDLE")
        if run is not _inspect:
            parser.add_argument("inputs", nargs="*", metavar="INPUT", help=arrays.HELP)
            parser.add_argument("--entry", metavar="NAME", help="which of its functions, if it has several")
            parser.add_argument("--device", help="such as vulkan:1")
        return parser.add_argument

    option = add("inspect", _inspect, "check a bundle, and say what it holds")
    option("--code", choices=("wgsl", "msl"), help="print its kernels in this language instead")
    option = add("run", _run, "run a bundle")
    option("--output", "-o", type=Path, metavar="FILE", help="a .npy file for one output, or a .npz file for all")
    option("--seed", type=int, default=0, help="for its random numbers (default: %(default)s)")
    option = add("bench", _bench, "time a bundle, on made-up inputs of the largest size if none are given")
    option("--kernels", action="store_true", help="also show each kernel's time")


def _inspect(options: argparse.Namespace) -> None:
    from cubepy.deploy.bundle import opened
    from cubepy.deploy.format.contents import Kind

    with opened(options.bundle) as contents:
        stored = sum(len(buffer.data) for buffer in contents.buffers)
    if options.code:
        for number, kernel in enumerate(contents.kernels):
            code = (
                kernel.codes[options.code].inflated().decode(errors="replace") if options.code in kernel.codes else ""
            )
            print(f"// kernel {number}: {shown(kernel.name)}", shown_lines(code), sep="\n")
        return
    lines = [f"file: {options.bundle.stat().st_size:,} bytes", f"weights: {stored:,} bytes"]
    lines.append(f"peak memory: {contents.memory:,} bytes")
    if state := [buffer.size for buffer in contents.buffers if buffer.kind == Kind.STATE]:
        lines.append(f"state: {sum(state):,} bytes in {len(state)} buffer{'s' * (len(state) > 1)}")
    if any(buffer.kind == Kind.RANDOM for buffer in contents.buffers):
        lines.append("draws random numbers")
    for entry in contents.entries:
        lines += [f"entry {entry.name}"] * bool(entry.name) + ["  " * bool(entry.name) + x for x in _described(entry)]
    lines += [f"metadata {key}: {text[:60]}{'...' * (len(text) > 60)}" for key, text in contents.notes.items()]
    steps = collections.Counter(step.kernel for entry in contents.entries for step in entry.variants[0].steps)
    lines += ["", "kernel  steps  units  shared bytes  buffers  name"]
    for number, (name, features, units, shared_bytes, _, written, *_) in enumerate(contents.kernels):
        needs = f" (needs {', '.join(features)})" * bool(features)
        lines.append(f"{number:6}  {steps[number]:5}  {units:5}  {shared_bytes:12,}  {len(written):7}  {name}{needs}")
    print(*map(shown, lines), sep="\n")


def _described(entry: Entry) -> list[str]:
    from cubepy.deploy.bundle import batch_sizes_of
    from cubepy.deploy.format.formulas import specs_of

    first, sizes = entry.variants[0], batch_sizes_of(entry)
    lines = [f"dim {dim.name}: {dim.bounds}" for dim in entry.dims]
    if first.inputs and not isinstance(sizes, range):
        lines.append(f"batch sizes: {', '.join(map(str, sizes))}")
    lines += [f"input {spec}" for spec in specs_of(entry, first, first.inputs)]
    return lines + [f"output {spec}" for spec in specs_of(entry, first, first.outputs)]


def _chosen(bundle: Bundle, entry: str | None) -> Bundle:
    if entry is None and len(bundle.entries) > 1:
        raise ArgumentError(f"the bundle has several entries: {', '.join(bundle.entries)}. Choose one with --entry.")
    return bundle if entry is None else bundle[entry]


def _largest_inputs(bundle: Bundle) -> list[Any]:
    largest = {name: dim.sizes[-1] for name, dim in bundle.dims.items()}
    return [
        arrays.dummy(dtype, tuple(largest[size] if isinstance(size, str) else size for size in shape))
        for _, shape, dtype in bundle.inputs
    ]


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
    bundle = _chosen(load(options.bundle, options.device), options.entry)
    bundle.seed(options.seed)
    suffixes = (".npy", ".npz") if len(bundle.outputs) == 1 else (".npz",)
    if options.output and options.output.suffix.lower() not in suffixes:
        raise ArgumentError(
            f"the bundle has {len(bundle.outputs)} outputs, for a file that ends in {' or '.join(suffixes)}"
        )
    result = bundle(*unnamed, **named)
    several = () if result is None else result if isinstance(result, tuple) else [result]
    values = result.values() if isinstance(result, dict) else several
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
    bundle = _chosen(load(options.bundle, device), options.entry)
    loaded = time.perf_counter() - start
    unnamed = unnamed if options.inputs else _largest_inputs(bundle)

    def milliseconds() -> float:
        if bundle.has_state:  # or a cache would fill up
            bundle.reset()
            device.sync()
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
