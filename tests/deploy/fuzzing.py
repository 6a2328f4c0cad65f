"""Fuzzes the C player's reader:  python -m tests.deploy.fuzzing SECONDS"""

import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from cubepy.deploy.format import writer
from cubepy.deploy.format.contents import HEADER, MAGIC
from tests.deploy import native, probes

# c/fuzz.c takes these from the end of its input: a fault, and the sizes of dims for each of two runs.
TAIL = struct.pack("<24I", 1, 0, *range(14), *[2] * 4, 4, 4, 4, 200)


def _shortened(code, level, strategy):
    deflater, start = zlib.compressobj(level, wbits=-zlib.MAX_WBITS, strategy=strategy), code.inflated()[:400]
    return code._replace(size=len(start), deflated=deflater.compress(start) + deflater.flush())


def _format_1():
    """Two plans of one step. The fixture is too large to fuzz quickly."""
    x = 1, ord("x"), 7, 1, 2, 2, 3
    notes = 1, 11, *struct.unpack("<3I", b"cubepy.work\0"), 3, *struct.unpack("<I", b"9 5\0")
    buffers, kernels = (2, *(256, 0, 0, 0) * 2), (1, 1, ord("k"), 0, 64, 0, 4, 1, 1, 1, 0, 1, 1, 0)
    words = (
        *notes,
        *buffers,
        *kernels,
        2,
        *(word for batch in (2, 1) for word in (batch, 1, *x, 1, *x, 1, 0, 3, 2, 1, 0)),
    )
    size = HEADER.size + 4 * len(words)
    return HEADER.pack(MAGIC, 1, 0, size, size) + struct.pack(f"<{len(words)}I", *words)


def seeds():
    """Format 1, and format 2 with all that it has, with each kind of DEFLATE block."""
    yield _format_1() + TAIL
    whole = probes.contents()
    kernel, (_, peek) = whole.kernels[-1], whole.entries
    for kind in ((0, zlib.Z_DEFAULT_STRATEGY), (9, zlib.Z_FIXED), (9, zlib.Z_DEFAULT_STRATEGY)):
        codes = {language: _shortened(kernel.codes[language], *kind) for language in ("spirv", "wgsl")}
        yield (
            b"".join(writer.encode(whole._replace(kernels=(kernel._replace(codes={}), kernel._replace(codes=codes)))))
            + TAIL
        )
    for formulas in (probes.SOUND, *([each] for each, _ in probes.UNDEFINED)):
        entries = probes.calculator("calculate", formulas), peek
        yield b"".join(writer.encode(whole._replace(kernels=(), entries=entries))) + TAIL


def command(folder, *options):
    for number, seed in enumerate(seeds()):
        Path(folder, f"seed_{number}").write_bytes(seed)
    return [native.build("fuzzer"), folder, "-timeout=30", *options]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        sys.exit(subprocess.run(command(corpus, f"-max_total_time={sys.argv[1]}", "-print_coverage=1")).returncode)
