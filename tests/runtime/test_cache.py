"""Nothing is compiled twice, and nothing stale is ever run."""

import errno
import gc
import hashlib
import logging
import os
import re
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, cli, f32
from cubepy.backends.shader import Shader
from cubepy.runtime import cache, compiling
from tests import rigs
from tests.runtime.processes import run_python

PROGRAM = """
import logging, sys
import cubepy as cb
logging.getLogger("cubepy").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("cubepy").setLevel(logging.DEBUG)
FACTOR = 2

@cb.func
def helper(v):
    return v + 1

@cb.kernel
def scale(x: cb.Array[cb.f32]) -> None:
    x[cb.index()] = helper(x[cb.index()]) * FACTOR

x = cb.ones((2, 2)) @ cb.ones(2)
scale.forall(2)(x)
print(x.sum().item())
"""


@pytest.mark.parametrize("kind", ["cpu", "vulkan", "wgpu"])
def test_a_second_process_compiles_nothing(kind, tmp_path):
    rigs.open_device(kind)
    settings = {"CUBEPY_DEVICE": kind, "CUBEPY_CACHE_DIR": str(tmp_path / "cache")}
    first = run_python(tmp_path, PROGRAM, **settings)
    assert "compiling scale" in first
    assert first.endswith("\n12.0\n")
    assert run_python(tmp_path, PROGRAM, **settings) == "12.0\n"


def test_an_edited_helper_or_constant_is_compiled_again(tmp_path):
    def result(source):
        return run_python(tmp_path, source, CUBEPY_DEVICE="cpu", CUBEPY_CACHE_DIR=str(tmp_path / "cache")).split()[-1]

    edits = [PROGRAM, PROGRAM.replace("v + 1", "v + 2"), PROGRAM.replace("FACTOR = 2", "FACTOR = 3")]
    assert [result(source) for source in edits] == ["12.0", "16.0", "18.0"]


@pytest.fixture
def compiled(caplog, tmp_path, monkeypatch):
    """How many kernels have been compiled, starting from an empty cache in `tmp_path`."""
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "cubepy")
    return lambda: sum(message.startswith("compiling") for message in caplog.messages)


def fresh_kernel():
    @cb.kernel
    def put(out: Array, scale: f32, constant: Const) -> None:
        out.flat[cb.index()] = scale / constant

    return put


def result(kernel, constant=2, shape=(3,), dtype=np.float32):
    out = np.zeros(shape, dtype)
    kernel.forall(out.size)(out, out.size, constant)
    return out.flat[-1]


def test_new_sizes_and_scalars_compile_nothing(device, compiled):
    kernel = fresh_kernel()
    assert [result(kernel, shape=(size,)) for size in (1, 6, 5000)] == [0.5, 3, 2500]
    assert compiled() == 1


def test_dtypes_ranks_and_constants_that_python_calls_equal_are_kept_apart(device, compiled):
    assert [result(fresh_kernel(), constant) for constant in (0.0, -0.0)] == [np.inf, -np.inf]
    assert result(fresh_kernel(), shape=(1, 3)) == result(fresh_kernel(), dtype=np.float16) == 1.5
    assert compiled() == 4


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(device, compiled, tmp_path, damage):
    result(fresh_kernel())
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert result(fresh_kernel()) == result(fresh_kernel()) == 1.5
    assert compiled() == 2


def test_a_cache_that_cannot_be_written_is_no_obstacle(cpu, compiled, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert result(fresh_kernel()) == 1.5


def test_a_read_only_cache_is_still_read(cpu, compiled, monkeypatch):
    result(fresh_kernel())
    real_open = os.open

    def read_only(path, flags, *mode):  # permissions would not stop a test that runs as root
        if flags & os.O_WRONLY:
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.setattr(os, "utime", lambda path: read_only(path, os.O_WRONLY))
    assert [result(fresh_kernel()), result(fresh_kernel(), 3), compiled()] == [1.5, 1, 2]


def test_a_full_disk_leaves_no_part_of_an_entry(cpu, compiled, tmp_path, monkeypatch):
    if os.name != "posix" or not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    real_open = os.open

    def on_a_full_disk(path, flags, *mode):
        os.close(real_open(path, flags, *mode))
        return real_open("/dev/full", os.O_WRONLY)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", on_a_full_disk)
        assert result(fresh_kernel()) == 1.5
    assert os.listdir(tmp_path / "cache") == []


SHARING = """
import os, sys, numpy as np, cubepy as cb
from cubepy.runtime import cache
cache.MAX_BYTES = 16_000  # so that they also delete one another's entries

@cb.kernel
def put(out: cb.Array[cb.i32], number: cb.Const[int]) -> None:
    out[0] = number

for process in range(8):
    if os.fork() == 0:
        for number in np.random.default_rng(process).permutation(12).tolist():
            put.forall(1)(out := np.zeros(1, np.int32), number)
            assert out[0] == number
        sys.stdout.flush()
        os._exit(0)
print([os.wait()[1] for _ in range(8)])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_eight_processes_share_it(vulkan, tmp_path):
    settings = {"CUBEPY_DEVICE": "vulkan", "CUBEPY_CACHE_DIR": str(tmp_path / "cache")}
    assert run_python(tmp_path, SHARING, **settings) == f"{[0] * 8}\n"
    assert all(len(path.stem) == 64 for path in (tmp_path / "cache").iterdir())


def test_another_version_or_driver_has_entries_of_its_own(cpu, compiled, monkeypatch, tmp_path):
    result(fresh_kernel())
    (first,) = (tmp_path / "cache").iterdir()
    monkeypatch.setattr(cpu._queue.driver, "identity", "a newer one")
    result(fresh_kernel())
    monkeypatch.setattr(cache, "_compiler_digest", lambda: b"a newer one")
    result(fresh_kernel(), 3)
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(first.read_bytes())  # sound, but under another's name
    assert [result(fresh_kernel(), 3), compiled()] == [1, 4]


@pytest.mark.skipif(os.name != "posix", reason="elsewhere the user's folder is what keeps it private")
def test_it_is_private_and_what_others_could_have_written_is_not_run(cpu, compiled, tmp_path):
    result(fresh_kernel())
    (entry,) = (tmp_path / "cache").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert [result(fresh_kernel()), compiled(), entry.stat().st_mode & 0o777] == [1.5, 2, 0o600]
    assert not cache._is_trusted(types.SimpleNamespace(st_uid=os.geteuid() + 1, st_mode=0o644))


def test_nothing_in_the_package_can_load_a_pickle_from_a_file():
    package, loading = rigs.ROOT / "cubepy", r"(import|from) (pickle|marshal|shelve)\b|allow_pickle=True"
    writing = "from pickle import PicklingError, dumps\n"  # neither name can read one
    sources = {path: path.read_text("utf-8").replace(writing, "") for path in package.rglob("*.py")}
    assert not [path for path, source in sources.items() if re.search(loading, source)]


def test_it_keeps_to_its_size_by_dropping_what_was_not_used_and_nothing_else(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    shader, keys = Shader("k", bytes(400), 1, 0, (), (), ()), [hashlib.sha256(bytes(k)).hexdigest() for k in range(300)]
    (tmp_path / "cache").mkdir()
    (own := tmp_path / "cache/water.shader").write_text("the user's")
    for age, path in enumerate(paths := list(map(cache.path_for, keys))):
        cache.store(path, shader, b"")
        os.utime(path, (age, age))
        assert cache.load(paths[0]) is not None
    assert 80_000 < sum(path.stat().st_size for path in own.parent.iterdir()) <= 100_000
    assert [cache.load(path) is None for path in (paths[1], paths[-1])] == [True, False]
    assert own.exists()


def test_the_command_shows_and_clears_it(cpu, compiled, tmp_path, capfd):
    def shown(*arguments):
        assert cli.main(["cache", *arguments]) == 0
        folder, *lines = capfd.readouterr().out.splitlines()
        assert folder == str(tmp_path / "cache")
        return [int(re.search(r": (\d+),", line)[1]) for line in lines]

    assert shown() == shown("clear") == [0, 0]
    result(fresh_kernel())
    for name in ("notes.txt", "water.shader", "0" * 64 + ".tuning"):
        (tmp_path / "cache" / name).touch()
    assert [shown(), shown("clear", "--keep-tuning"), shown("clear")] == [[1, 1], [0, 1], [0, 0]]
    assert sorted(os.listdir(tmp_path / "cache")) == ["notes.txt", "water.shader"]


def test_a_plans_kernels_are_compiled_at_the_same_time(vulkan, monkeypatch):
    driver, both = vulkan._queue.driver, threading.Barrier(2, timeout=60)
    compile_ = driver.compile
    monkeypatch.setattr(compiling, "_workers", lambda workers=ThreadPoolExecutor(2): workers)  # noqa: B008
    monkeypatch.setattr(driver, "compile", lambda *given: (both.wait(), compile_(*given))[1])

    @cb.jit
    def two_kernels(a, b):
        fresh_kernel().forall(1)(a, 6.0, 2)
        fresh_kernel().forall(1)(b, 6.0, 3)

    two_kernels(a := cb.tensor([0.0]), b := cb.tensor([0.0]))
    assert (a.item(), b.item()) == (3, 2)


def test_code_that_was_replaced_since_its_import_shares_no_entries(tmp_path, monkeypatch):
    digest = cache._compiler_digest.__wrapped__
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    assert digest() != digest()  # no source to go by
    (tmp_path / "emitter.py").write_text("new")
    os.utime(tmp_path / "emitter.py", (1000, 1000))
    monkeypatch.setattr(cache, "_IMPORTED_AT", 999)
    running_old_code = digest()
    monkeypatch.setattr(cache, "_IMPORTED_AT", 1001)
    assert digest() == digest() != running_old_code


def test_queued_work_holds_few_pipelines_of_dropped_kernels(vulkan, monkeypatch):
    driver, alive, most = vulkan._queue.driver, weakref.WeakSet(), 0
    record = driver.record
    monkeypatch.setattr(driver, "record", lambda pipeline, *rest: (alive.add(pipeline), record(pipeline, *rest)))
    out = cb.tensor([0.0])
    for _ in range(20):
        fresh_kernel().forall(1)(out, 6.0, 2)
        gc.collect()
        most = max(most, len(alive))
    assert out.item() == 3
    assert 0 < most <= 10, "one for each batch in flight"
