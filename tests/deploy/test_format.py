"""All three readers open format 1, and refuse a broken file with the same reason."""

import struct
import zlib

import pytest

from cubepy.deploy import bundle as bundles
from cubepy.deploy.format import writer
from cubepy.deploy.format.contents import Buffer, Code, Contents, Entry, Kernel, Kind, Port, Step, Variant
from cubepy.dsl.types import F32, I32
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression, Operation
from tests.deploy import fuzzing, models, native, players

READERS = ("cpu", "vulkan", "chromium")

CODES = dict.fromkeys(("spirv", "wgsl", "numpy"), Code("main", 8, Code.of("", b"four").deflated))
KERNEL = Kernel("k", (), 1, 0, 0, (True, False), (), CODES)
BUFFERS = (Buffer(256), Buffer(256), Buffer(256, Kind.WEIGHT, b"data"))
CONSTANTS = tuple(Expression(Operation.CONSTANT, value) for value in (2, 32, 1 << 16, -1))
X, STEP = Port("x", F32, 1, (0, 1)), Step(0, 0, 0, (1, 2))
PLAN = Variant(CONSTANTS, (), 0, (), (X,), (X,), (STEP,))
ENTRY = Entry("", "array", (), (PLAN,))
DIMS, DIM = (Dim("dim", min=2, max=9, multiple_of=2),), Expression(Operation.DIM, 0)


def file(buffers=BUFFERS, kernel=KERNEL, entries=None, dims=(), plans=None, more=None, **of_plan):
    """`more` is expression 4."""
    plan = PLAN._replace(expressions=(*CONSTANTS, more) if more else CONSTANTS, **of_plan)
    entries = (ENTRY._replace(dims=dims, variants=(plan,) if plans is None else plans),) if entries is None else entries
    return b"".join(writer.encode(Contents({"key": "text"}, buffers, (kernel,), entries)))


def patched(data, at, word):
    """With a checksum that is right."""
    at = data.index(at[0]) + at[1] if isinstance(at, tuple) else at
    data = data[:at] + struct.pack("<I", word) + data[at + 4 :]
    return data[:12] + struct.pack("<I", zlib.crc32(data[16:])) + data[16:]


def broken_files():
    """Each, with its reason."""
    real, plain = models.FORMAT_1.read_bytes(), file()
    index_end = struct.unpack_from("<I", plain, 24)[0]
    yield from ((real[:size], "is truncated") for size in (0, 5, 31, 32, len(real) // 2, len(real) - 1))
    for at in (12, 40, len(real) // 2, len(real) - 1):
        yield real[:at] + bytes([real[at] ^ 1]) + real[at + 1 :], "its checksum does not match"
    yield real + b"\n", "was altered: it has"
    yield real.replace(b"\r\n", b"\n"), "not a cubepy bundle"
    yield b"<!doctype html>" * 9, "not a cubepy bundle"
    yield patched(real, 8, 3), "has format 3, which is newer than 2. Upgrade"
    yield patched(plain, (b"\1\0\0\0k\0", 8), 4), "`k` needs a feature that is newer"
    yield patched(plain, 8, 0), "its header is wrong"
    yield patched(plain, 28, 1), "its header is wrong"
    yield patched(plain, 24, index_end - 4), "its index ends early"
    yield patched(plain, 24, index_end + 4), "its index is too long"
    yield patched(plain, (b"key", -4), 2**32 - 1), "its index ends early"
    yield patched(plain, (b"key", -4), 2), "a text is not terminated"
    yield patched(plain, (b"main", 12), 2**32 - 1), "data lies outside the file"
    yield patched(plain, (b"\1\0\0\0x\0", 8), 8), "a dtype is out of range"
    yield file(buffers=()), "no buffer for faults"
    yield file(buffers=(*BUFFERS, Buffer(100))), "a buffer's size is wrong"
    yield file(buffers=(*BUFFERS, Buffer(256, Kind.WEIGHT, bytes(260)))), "a buffer's size is wrong"
    yield file(kernel=KERNEL._replace(scalar_bytes=132)), "the size of a kernel's scalars is out of range"
    yield file(kernel=KERNEL._replace(units=0)), "a kernel's layout is wrong"
    yield file(plans=()), "it has no plan"
    yield file(plans=(PLAN, PLAN._replace(outputs=(X._replace(dtype=I32),)))), "inputs or outputs differ"
    yield file(plans=(PLAN, PLAN._replace(inputs=(X._replace(shape=(0,)),)))), "inputs or outputs differ"
    yield file(inputs=(X._replace(buffer=2),)), "an input's buffer is taken"
    yield file(outputs=(X._replace(buffer=3),)), "a buffer's number is out of range"
    yield file(outputs=(X._replace(shape=(2,) * 4),)), "a tensor is larger than its buffer"
    yield file(outputs=(X._replace(shape=(3,)),)), "an axis is out of range"
    yield file(steps=(STEP._replace(kernel=1),)), "a kernel's number is out of range"
    yield file(steps=(STEP._replace(buffers=(2, 1)),)), "a step writes a weight"
    yield file(steps=(STEP._replace(buffers=(1, 1)),)), "a buffer that it binds twice"
    yield file(buffers=(*BUFFERS, Buffer(256, 4))), "a buffer's kind is out of range"
    yield file(buffers=(*BUFFERS, Buffer(256, Kind.SCRATCH, b"data"))), "a scratch buffer has data"
    yield file(buffers=(*BUFFERS, *[Buffer(256, Kind.RANDOM)] * 2)), "it has two random states"
    weight = struct.pack("<2I", 256, Kind.WEIGHT)
    yield patched(plain, (weight, 8), 0), "its data is out of order"
    yield patched(plain, (b"main", 12), len(plain) - 6), "its data is out of order"
    yield patched(twice := file(buffers=(*BUFFERS, BUFFERS[2])), (weight, 8), len(twice) - 4), "out of order"
    yield file(entries=()), "it has no entry"
    yield file(entries=(ENTRY, ENTRY)), "two entries have the same name"
    yield patched(file(entries=(ENTRY._replace(name="one"),)), (b"one", 4), 3), "what an entry returns is out of"
    varying = file(dims=DIMS, more=DIM, inputs=(X._replace(shape=(4,)),))
    for offset, word in ((4, 9), (8, 1), (8, 2**31), (12, 0)):
        yield patched(varying, (b"dim\0", offset), word), "a dim's bounds are wrong"
    yield file(dims=DIMS), "a dim is the axis of no input"
    yield file(more=DIM), "a dim's number is out of range"
    yield file(more=Expression(10, 0)), "an operation is out of range"
    for wrong in ((Operation.ADD, 4, 0), (Operation.LESS, 0, 4), (Operation.BIT_LENGTH, 0, 1)):
        yield file(more=Expression(*wrong)), "an expression's number is out of range"
    for field in ({"guards": (4,)}, {"size_words": (4,)}, {"outputs": (X._replace(shape=(4,)),)}):
        yield file(sizes_buffer=1, **field), "an expression's number is out of range"
    for field in ("cubes", "work"):
        yield file(steps=(STEP._replace(**{field: 4}),)), "an expression's number is out of range"
    yield file(more=Expression(Operation.MIN, 0), inputs=(X._replace(shape=(4,)),)), "neither a constant nor a dim"
    for buffer, count in ((0, 1), (2, 1), (1, 65)):
        yield file(sizes_buffer=buffer, size_words=(0,) * count), "a plan's sizes buffer is wrong"
    first_grid = real.index(b"is_positive\0") + 40  # past the last port, the count of steps, and a kernel's number
    yield patched(real, first_grid, 65536), "a step's grid is out of range"
    yield plain, "a kernel's code does not inflate"


@pytest.mark.parametrize("name", READERS)
def test_a_broken_file_is_refused_with_the_reason(name, tmp_path):
    files, reasons = zip(*broken_files(), strict=True)
    paths = [tmp_path / f"{number}.cube" for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    for reason, (code, message) in zip(reasons, players.find(name).refusals(paths), strict=True):
        assert reason in message
        assert code == ("newer-bundle" if "newer" in reason else "bad-bundle")


@pytest.mark.parametrize("name", ["wgpu", "chromium"])
def test_code_that_is_absent_or_does_not_compile_is_an_error(name, tmp_path):
    paths = tmp_path / "absent.cube", tmp_path / "wrong.cube"
    for path, language in zip(paths, ("msl", "wgsl"), strict=True):
        path.write_bytes(file(kernel=KERNEL._replace(codes={language: Code.of("main", b"not a shader")})))
    absent, wrong = players.find(name).refusals(paths)
    assert absent.code == "unsupported" and "no code of kernel `k`" in absent.message
    assert wrong.code == "device-failed" and "kernel `k` did not compile" in wrong.message


def test_the_fixture_is_the_one_that_was_released():
    """Never make it again: users have files like it."""
    assert zlib.crc32(models.FORMAT_1.read_bytes()) == 0x7164CCEB


def test_format_1_runs_from_python(device):
    inputs = models.small_inputs(2)
    models.assert_same(bundles.load(models.FORMAT_1)(**inputs), models.small_outputs(**inputs))


@pytest.mark.parametrize("name", ["vulkan", "wgpu", "chromium"])
def test_format_1_runs_in_the_players(name):
    inputs = models.small_inputs(2)
    models.assert_same(*players.find(name).run(models.FORMAT_1, [inputs]), models.small_outputs(**inputs))


@pytest.mark.slow
def test_a_short_fuzzing_finds_no_crash(tmp_path):
    native.call(*fuzzing.command(tmp_path, "-seed=1", "-runs=5000"))
