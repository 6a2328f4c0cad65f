"""`cubepy emit` prints what `launcher.emit` returns."""

import sys

import numpy as np
import pytest

from cubepy import cli
from tests import rigs
from tests.dsl import modules

SOURCE = """
import cubepy as cb
from cubepy import Array, Const, f16, f32

print("noise")  # naïve

@cb.func
def twice(v):
    return 2 * v

@cb.kernel
def saxpy(a: f32, x: Array[f32], /, y: Array):
    y[cb.index()] += a * x[cb.index()]

@cb.kernel
def staged(x: Array, width: Const[int], f: Const, flip: Const[bool] = True):
    slab = cb.shared(x.dtype, width)
    slab[cb.UNIT_POS] = f(x[0, cb.UNIT_POS])
    cb.sync_cube()
    x[1, cb.UNIT_POS] = slab[-1 - cb.UNIT_POS if flip else 0]

if __name__ == "__main__":
    raise SystemExit("this should not run")
"""
STAGED = ["--cube", "8,2", "--arg", "x=f16[:, :]", "--arg", "width=16", "--arg", "f=twice"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my kernels.py").write_text(SOURCE, encoding="utf-8")
    return tmp_path / "my kernels.py"


@pytest.mark.parametrize("target", ["wgsl", "msl", "spirv"])
def test_each_target(file, target, capfd):
    module, ones = modules.load(file.with_name("twin.py"), SOURCE), np.ones(1, np.float32)
    for name, options, expected in [
        ("saxpy", [], module.saxpy.forall(9).emit(target, 2.0, ones, ones)),
        ("staged", STAGED, module.staged[3, (8, 2)].emit(target, np.ones((2, 16), np.float16), 16, module.twice)),
    ]:
        capfd.readouterr()
        output = ["--output", str(file.with_suffix(".spv"))] if target == "spirv" else []
        assert cli.main(["emit", f"{file}:{name}", "--target", target, *options, *output]) == 0
        assert (file.with_suffix(".spv").read_bytes() if output else capfd.readouterr().out) == expected


def test_as_a_program_on_a_file_saved_by_windows(file):
    file.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    done = rigs.run_python("-m", "cubepy", "emit", f"{file}:saxpy", "--target", "spirv", "-o", file.with_suffix(".spv"))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert file.with_suffix(".spv").read_bytes().startswith(b"\x03\x02\x23\x07")


@pytest.mark.parametrize(
    "saved",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.replace("    ", "\t").rstrip().encode(),
        ("# coding: cp1252" + SOURCE).encode("cp1252"),
    ],
    ids=["windows", "tabs", "declared"],
)
def test_files_as_editors_save_them(file, saved, capfd):
    expected = modules.load(file.with_name("twin.py"), SOURCE).saxpy.forall(1).emit("msl", 0.0, *np.ones((2, 1)))
    file.write_bytes(saved)
    capfd.readouterr()
    assert cli.main(["emit", f"{file}:saxpy", "--target", "msl"]) == 0
    assert capfd.readouterr().out == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (SOURCE.encode("utf-16"), "saved as UTF-8?"),
        (SOURCE.replace("noise", "naïve").encode("cp1252"), "saved as UTF-8?"),
        (b"def broken(:", "my kernels.py, line 1"),
        (b"raise SystemExit", "exits when it is imported"),
    ],
    ids=["utf-16", "undeclared", "syntax", "exits"],
)
def test_files_that_python_cannot_import(file, saved, message, capfd):
    file.write_bytes(saved)
    assert cli.main(["emit", f"{file}:saxpy", "--target", "msl"]) == 1
    assert message in capfd.readouterr().err


def test_a_file_inside_a_package(file, capfd):
    package = file.with_name("emitted_package")
    package.mkdir()
    (package / "__init__.py").write_text("SCALE = 123.5")
    (package / "kernels.py").write_text("from . import SCALE" + SOURCE.replace("a * x", "SCALE * x"), encoding="utf-8")
    assert cli.main(["emit", f"{package / 'kernels.py'}:saxpy", "--target", "msl"]) == 0
    assert "123.5" in capfd.readouterr().out


def test_a_profile_emulates_halves(file, capfd):
    for profile, has_halves in (([], True), (["--profile", "portable"], False)):
        assert cli.main(["emit", f"{file}:staged", "--target", "wgsl", *STAGED, *profile]) == 0
        assert ("enable f16;" in capfd.readouterr().out) == has_halves


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", [], "name the kernel as FILE.py:KERNEL"),
        (".missing:saxpy", [], "No such file"),
        (":twice", [], "has no kernel `twice`. It has saxpy, staged."),
        (":staged", [], "the shader depends on `width`. Give it with --arg width=VALUE."),
        (":saxpy", ["--arg", "z=1"], "NAME is one of a, x, y"),
        (":saxpy", ["--arg", "x=float[:]"], "'float[:]' is not a Python literal"),
        (":saxpy", ["--arg", "x=i32[:]"], "must be an array of f32"),
        (":saxpy", ["-o", "missing/kernels.py"], "a shader would replace"),
        (":saxpy", ["--forall", "0"], "the number of axes"),
        (":saxpy", ["--cube", "64"], "my kernels.py:13"),
        (":staged", [*STAGED, "--cube", "256", "--profile", "portable"], "the portable profile allows 128"),
    ],
)
def test_mistakes(file, suffix, options, message, capfd):
    assert cli.main(["emit", f"{file}{suffix}", "--target", "msl", *options]) == 1
    out, err = capfd.readouterr()
    assert not out
    assert message in err


def test_a_letter_that_the_code_page_lacks_is_escaped(tmp_path):
    done = rigs.run_python("-m", "cubepy", "player", "web", tmp_path / "é", PYTHONIOENCODING="cp932")
    assert done.returncode == 0 and "\\xe9" in done.stdout, done.stderr
