"""Nothing is compiled twice, and nothing stale is ever run."""

import logging
import os

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f32
from cubepy.runtime import cache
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
