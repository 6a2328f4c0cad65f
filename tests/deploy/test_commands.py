"""`cubepy export`, `inspect`, `run`, `bench` and `player`."""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import cubepy as cb
from cubepy import cli
from cubepy.deploy.format import writer
from cubepy.errors import ShapeError
from tests import rigs
from tests.deploy import models, probes

X = np.arange(6.0).reshape(2, 3)
SCRIPT = """
import cubepy as cb

def double(x):
    return 2 * x

def build():
    layer = cb.nn.Linear(32, 32)
    return layer
"""
ONNX = """
<ir_version: 10, opset_import: ["": 18]>
model (float[batch, 3] x, int64[batch, length] ids) => (float[batch, length] file, float[batch, 3] negated)
{ file = GatherElements <axis = 1> (x, ids)  negated = Neg (x) }
"""


@pytest.fixture
def command(cpu, tmp_path, monkeypatch, capfd):
    """Gives the status and all that was printed. The folder has a model of each kind, and `x.npy`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("net.py").write_text(SCRIPT)
    onnx.save(onnx.parser.parse_model(ONNX), "picker.onnx")
    np.save("x.npy", X)

    def run(*words):
        return cli.main(list(map(str, words))), "".join(capfd.readouterr())

    return run


def test_entries_dims_and_state(command):
    Path("m.cube").write_bytes(b"".join(writer.encode(probes.contents())))
    _, text = command("inspect", "m.cube")
    assert "state: 8,192 bytes in 1 buffer\ndraws random numbers\nentry add\n  dim rows: from 0 to 4\n" in text
    assert "  dim columns: from 2 to 501 in multiples of 2\n  input x: i32[rows, columns]\n" in text
    assert "  output total: i32[rows * columns]\nentry peek\n  output state: i32[2048]\n" in text
    assert command("run", "m.cube", "i32[1,2]", "i8[1]", "--entry", "add") == (0, "total: i32[2]\n[ 6 -5]\n")
    status, text = command("run", "m.cube")
    assert status and "several entries: add, peek. Choose one with --entry." in text
    status, text = command("bench", "m.cube", "--entry", "add")
    assert not status and "median of" in text


def test_run_takes_a_seed(command):
    cb.deploy.export(lambda: cb.uniform(3), (), "m.cube")
    assert command("run", "m.cube", "--seed", 5, "-o", "y.npy") == (0, "output: f32[3]\n")
    cb.seed(5)
    np.testing.assert_array_equal(np.load("y.npy"), cb.uniform(3).numpy())


def test_from_onnx_to_outputs(command):
    status, text = command("export", "picker.onnx", "--batch-sizes", "2", "ids=i32[1,2]")
    assert (status, text.splitlines()[0]) == (0, "wrote picker.cube")
    np.savez_compressed("ids.npz", ids=[[2, 0], [1, 1]])
    assert command("run", "picker.cube", "x.npy", "ids.npz", "-o", "y.npz") == (
        0,
        "file: f32[2, 2]\nnegated: f32[2, 3]\n",
    )
    with np.load("y.npz") as outputs:
        models.assert_same(outputs, {"file": np.array([[2, 0], [4, 4]]), "negated": -X})


def test_bounds_for_the_named_axes_of_an_onnx_file(command):
    assert command("export", "picker.onnx", "--dim", "batch=9", "--dim", "length=2..6/2")[0] == 0
    assert command("export", "picker.onnx", "f32[5,3]", "--dim", "batch=9", "--dim", "length=6", "-o", "b.cube")[0] == 0
    for file, shape in [("picker", (1, 2)), ("picker", (9, 6)), ("b", (2, 1))]:
        rng = np.random.default_rng(0)
        x, ids = rng.standard_normal((shape[0], 3), np.float32), rng.integers(0, 3, shape, np.int32)
        np.testing.assert_array_equal(cb.deploy.load(f"{file}.cube")(x, ids)[0], np.take_along_axis(x, ids, 1))
    with pytest.raises(ShapeError, match=r"length.* from 2 to 6 in multiples of 2"):
        cb.deploy.load("picker.cube")(x, ids)


@pytest.mark.parametrize(
    "words",
    ["f32[rows,3]", "x=f32[rows,3]", "x.npy --axis 0:0=rows", "x=x.npy --axis x:-2=rows", "x=x.npy --axis 0:0=rows"],
)
def test_bounds_for_any_axis(words, command):
    assert command("export", "net.py:double", *words.split(), "--dim", "rows=0..7")[0] == 0
    for rows in (0, 1, 7):
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        np.testing.assert_array_equal(cb.deploy.load("net.cube")(x), 2 * x, strict=True)


def test_from_python_with_options(command):
    Path("labels.txt").write_bytes("é\r\n\x1b[2Jb".encode("utf-8-sig"))
    options = "--weights", "int4", "--width", "w*=int8", "--metadata", "labels=@labels.txt", "--metadata", "a=b=c"
    status, text = command("export", "net.py:build()", "input=f32[1, 32]", *options, "-o", "m.cube")
    assert status == 0 and "(1 as int8)" in text
    assert cb.deploy.load("m.cube").metadata == {"labels": "é\n\x1b[2Jb", "a": "b=c"}
    assert "metadata labels: é\\n\\x1b[2Jb\n" in command("inspect", "m.cube")[1]


def test_names_in_reports_and_errors_cannot_steer_the_terminal(command):
    Path("odd.py").write_text(r'def model(**named): return {"\x1b[2Jy": -named["\x1b[2Jx"]}')
    status, text = command("export", "odd.py:model", "\x1b[2Jx=x.npy")
    assert status == 0 and "error of \\x1b[2Jy" in text
    status, text = command("run", "odd.cube")
    assert status == 1 and "inputs are \\x1b[2Jx" in text


def test_arrays_as_numpy_saves_them(command):
    assert command("export", "net.py:double", "x.npy")[0] == 0
    for array in (np.asfortranarray(X), X.astype(">f4"), X.astype(np.float16)):
        np.save("a=b.npy", array)
        np.savez("one.npz", array)
        for word in ("a=b.npy", "x=a=b.npy", "one.npz"):
            assert command("run", "net.cube", word, "-o", "y.npy") == (0, "output: f32[2, 3]\n")
            np.testing.assert_array_equal(np.load("y.npy"), 2 * X)
    assert command("run", "net.cube", "x.npy") == (0, f"output: f32[2, 3]\n{2 * X}\n")


def test_inspect_and_bench(command, monkeypatch):
    status, text = command("inspect", models.FORMAT_1)
    assert status == 0 and "input columns: i32[2]\noutput raised: f32[2, 10]\n" in text
    assert re.search(r"\n +\d +1 +16 +64 +2  add_row_maximum\n", text)
    assert command("inspect", models.FORMAT_1, "--code", "wgsl")[1].count("@compute") == 9
    monkeypatch.setattr("cubepy.cli.bundles._BENCH_SECONDS", 0)
    status, text = command("bench", models.FORMAT_1, "--kernels")
    assert status == 0 and "median of 3 runs" in text and "9 dispatches" in text and "add_row_maximum" in text


@pytest.mark.parametrize(("kind", "edited"), [("c", "CMakeLists.txt"), ("web", "index.html")])
def test_a_player_is_written_and_never_over_other_work(command, kind, edited):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder, sources = Path("app/cubepy"), files(rigs.ROOT / "cubepy/deploy/players" / kind)
    for _ in range(2):
        assert command("player", kind, folder)[0] == 0
    shipped = files(folder)
    assert shipped.keys() == {path for path in sources if path.parts[0] != "cubepy"}  # which is joined to cubepy.js
    assert all(shipped[path] == sources[path] for path in shipped if path.name != "cubepy.js")
    (folder / edited).write_text("mine")
    assert command("player", kind, folder) == (
        1,
        f"cubepy: {folder} has its own {edited}. Use another folder, or --force.\n",
    )
    assert (folder / edited).read_text() == "mine"
    assert command("player", kind, folder, "--force")[0] == 0
    assert files(folder) == shipped


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export picker.onnx", "the sizes of `ids` may vary (batch,length)"),
        ("export picker.onnx y=x.npy", "inputs are x, ids"),
        ("export picker.onnx -o picker.onnx", "would replace picker.onnx"),
        ("export picker.onnx --dim length=4 --dim rows=4", "no axis is named `rows`. The model names batch, length."),
        ("export picker.onnx --dim length=4-8", "--dim takes bounds such as length=512"),
        ("export picker.onnx --dim length=8..4", "has no sizes"),
        ("export picker.onnx ids=i32[1,9] --dim length=4", "`length` is 9 in axis 1 of `ids`"),
        ("export net.py:double f32[rows,3]", "--dim rows=MAX"),
        ("export net.py:double x.npy --dim rows=4 --axis y:0=rows", "names the input 'y', and the inputs are 0"),
        ("export net.py:double x.npy --dim rows=4 --axis 0=rows", "--axis takes an input's name or position"),
        ("export net.py:double x.npy --dim rows=4 --axis 0:2=rows", "`x` has 2 axes"),
        ("export absent.onnx", "absent.onnx"),
        ("export net.py x.npy", "name the model as net.py:NAME"),
        ("export net.py:triple x.npy", "no module or function `triple`"),
        ("export net.py:double", "give the model's example inputs"),
        ("export net.py:double y=x.npy", "cannot take these inputs"),
        ("export net.py:build x.npy", "cannot take these inputs"),
        ("export net.py:double float[3]", "no dtype 'float'"),
        ("export net.py:double f32[99999,99999]", "too large"),
        ("export net.py:double x.npy --metadata labels=@x.npy", "not UTF-8"),
        ("export net.py:double x.npy --width f16", "joined by ="),
        ("inspect picker.onnx", "picker.onnx: this is not a cubepy bundle"),
        ("run BUNDLE net.py", "net.py is not a whole .npy"),
        ("run BUNDLE cut.npy", "cut.npy is not a whole .npy"),
        ("run BUNDLE objects.npy", "objects.npy is not a whole .npy"),
        ("run BUNDLE words.npy i32[2]", "<U1"),
        ("run BUNDLE absent.npy", "absent.npy"),
        ("run BUNDLE image=x.npy image=x.npy", "`image` is given twice"),
        ("run BUNDLE x.npy i32[2]", "takes image (2, 3, 8, 8)"),
        ("run BUNDLE -o y.npy", "3 outputs, for a file that ends in .npz"),
    ],
)
def test_mistakes(command, words, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([None]))
    np.save("words.npy", np.array(["a"]))
    status, text = command(*(models.FORMAT_1 if word == "BUNDLE" else word for word in words.split()))
    assert status == 1 and text.startswith("cubepy: ") and message in text
