"""Writes a large bundle, and measures the host memory of loading it:  python -m tests.deploy.large FILE [MEGABYTES]"""

import sys
import time
from pathlib import Path

import numpy as np

import cubepy as cb
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from cubepy.deploy.format.contents import Buffer, Contents, Entry, Kind, Port, Variant
from cubepy.dsl.types import U32
from cubepy.nn.files import replace_file
from cubepy.runtime.sizes.table import Table

WEIGHT_BYTES = 120 << 20  # which the pool does not round up


def words(number, size):
    return np.arange(number, number + size // 4, dtype=np.uint32)


def write(path, count, size=WEIGHT_BYTES):
    """Entry `k` gives weight `k`, which is `words(k, size)`."""
    data, table = words(0, size + 4 * count).view(np.uint8).data, Table()
    buffers = Buffer(256), *(Buffer(size, Kind.WEIGHT, data[4 * k : 4 * k + size]) for k in range(count))
    ports = [Port("weight", U32, 1 + k, (table.number(size // 4),)) for k in range(count)]
    plans = [Variant(table.expressions, (), 0, (), (), (port,), ()) for port in ports]
    entries = tuple(Entry(str(k), "array", (), (plan,)) for k, plan in enumerate(plans))
    replace_file(path, writer.encode(Contents({}, buffers, (), entries)))


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def measure(path):
    """The bytes by which the peak of loading passes the buffers, which are host memory on a software driver."""
    device = cb.device()
    cb.tensor([1]).numpy()
    Path("/proc/self/clear_refs").write_text("5")  # which restarts the peak
    before, start = _status("VmRSS"), time.perf_counter()
    bundle = cb.deploy.load(path)
    device.sync()
    added, seconds = _status("VmHWM") - before, time.perf_counter() - start
    with bundles.opened(path) as contents:
        number, size = len(contents.entries) - 1, contents.buffers[-1].size
    assert np.array_equal(bundle[str(number)](), words(number, size))
    is_on_host = device._queue.runs_numpy or device._queue.driver.is_software
    return added - contents.memory * is_on_host, seconds


if __name__ == "__main__":
    if sys.argv[2:]:
        write(sys.argv[1], -(-int(sys.argv[2]) * 10**6 // WEIGHT_BYTES))
    print("{} bytes beyond the buffers, in {:.1f} s".format(*measure(sys.argv[1])))
