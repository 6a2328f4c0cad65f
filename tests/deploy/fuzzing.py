"""Fuzzes the C player's reader:  python -m tests.deploy.fuzzing SECONDS"""

import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from tests.deploy import models, native

FAULT = struct.pack("<16I", 1, 0, *range(14))  # c/fuzz.c takes this from the end of its input


def _shortened(code, level, strategy):
    deflater, start = zlib.compressobj(level, wbits=-zlib.MAX_WBITS, strategy=strategy), code.inflated()[:400]
    return code._replace(size=len(start), deflated=deflater.compress(start) + deflater.flush())


def seeds():
    """A real bundle, cut down to one kernel that reports faults, with each kind of DEFLATE block."""
    whole = bundles.read(models.FORMAT_1)
    number, kernel = next((k, each) for k, each in enumerate(whole.kernels) if each.name == "pick")
    first = whole.variants[0]
    first.plan.dispatches = [each._replace(program=0) for each in first.plan.dispatches if each.program == number]
    buffers = tuple(buffer._replace(data=buffer.data[:4]) for buffer in whole.buffers)
    for kind in ((0, zlib.Z_DEFAULT_STRATEGY), (9, zlib.Z_FIXED), (9, zlib.Z_DEFAULT_STRATEGY)):
        codes = {language: _shortened(kernel.codes[language], *kind) for language in ("spirv", "wgsl")}
        variants = (first, first._replace(batch_size=1))
        small = whole._replace(buffers=buffers, kernels=(kernel._replace(codes=codes),), variants=variants)
        yield b"".join(writer.encode(small)) + FAULT


def command(folder, *options):
    for number, seed in enumerate(seeds()):
        Path(folder, f"seed_{number}").write_bytes(seed)
    return [native.build("fuzzer"), folder, "-timeout=30", *options]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        sys.exit(subprocess.run(command(corpus, f"-max_total_time={sys.argv[1]}", "-print_coverage=1")).returncode)
