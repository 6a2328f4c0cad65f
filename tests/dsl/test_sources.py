"""Kernels compile wherever Python keeps their text, and say what to do where it keeps none."""

import __future__

import ast
import doctest
import functools
import importlib.util
import os
import subprocess
import sys
import zipfile
import zipimport
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from tests import rigs
from tests.dsl import modules

pytestmark = pytest.mark.usefixtures("cpu")

# As it would be typed: a blank line ends each definition.
SESSION = """\
import numpy as np, cubepy as cb

@cb.func
def twice(v):
    return 2 * v

@cb.kernel
def fill(x):
    x[cb.index()] = twice(cb.index()) + 1

x = np.zeros(3, np.int32)

fill.forall(3)(x); print("first", x)

@cb.func
def twice(v):
    return 20 * v

fill.forall(3)(x); print("second", x)

"""
PRINTED = ("first [1 3 5]", "second [ 1 21 41]")
NO_SOURCE = (
    "the source of `fill` cannot be found\n"
    "cubepy compiles source text. Define the function in a .py file, a notebook or IPython cell, "
    "or the prompt of Python 3.13 or later. Write generated code to a file and import it."
)
_ENVIRONMENT = {"CUBEPY_DEVICE": "cpu", "PYTHONPATH": str(Path(cb.__file__).parent.parent)}


def python(*arguments, folder, typed=None):
    environment = {**os.environ, **_ENVIRONMENT, "HOME": str(folder), "IPYTHONDIR": str(folder)}
    options = {"input": typed, "env": environment, "cwd": folder, "text": True, "timeout": 120}
    return subprocess.run(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    ).stdout


def assert_ran(output):
    assert all(line in output for line in PRINTED), output


def filled(kernel):
    x = np.zeros(3, np.int32)
    kernel.forall(3)(x)
    return x.tolist()


def test_the_command_line(tmp_path):
    assert_ran(python("-c", SESSION, "an argument", folder=tmp_path))


def test_the_basic_prompt(tmp_path):
    output = python("-i", folder=tmp_path, typed=SESSION)
    if sys.version_info >= (3, 13):
        assert_ran(output)
    else:
        assert NO_SOURCE in output


@pytest.mark.skipif(sys.version_info < (3, 13), reason="not tested: the prompts. To get them, use Python 3.13.")
@pytest.mark.parametrize("is_basic", [False, True], ids=["new", "basic"])
def test_typing_at_the_prompt_of_a_terminal(tmp_path, is_basic):
    pexpect = pytest.importorskip("pexpect")
    environment = {**os.environ, **_ENVIRONMENT, "HOME": str(tmp_path), "TERM": "xterm", "NO_COLOR": "1"}
    environment |= {"PYTHON_BASIC_REPL": "1"} if is_basic else {}
    lines = [*SESSION.splitlines(), "print(twice._code.co_filename); exit()"]
    with pexpect.spawn(sys.executable, env=environment, cwd=tmp_path, encoding="utf-8", timeout=20) as terminal:
        terminal.expect(">>> ")
        for line in lines:
            terminal.send(f"{line if is_basic else line.lstrip()}\r")  # the new prompt indents by itself
        output = terminal.read()
    assert_ran(output)
    assert ("<stdin" if is_basic else "<python-input-") in output


def test_ipython_cells(tmp_path):
    if importlib.util.find_spec("IPython") is None:
        rigs.lacking("IPython cells", "install the `test` extra")
    cells = [
        *SESSION.split("\n\n"),
        "%who int\nimport asyncio\nawait asyncio.sleep(0)\n@cb.kernel\ndef magic(x):\n    x[0] = 77",
        "magic.forall(1)(x); print('magic', x[0])",
        "%%time\n@cb.kernel\ndef timed(x):\n    x[0] = 88\n",
        "try: timed.forall(1)(x)\nexcept cb.CompileError as e: print(e)",
        "@cb.kernel\ndef wrong(x):\n    x[0] = [1]\ntry: wrong.forall(1)(x)\nexcept cb.CompileError as e: print(e)",
    ]
    script = f"from IPython import InteractiveShell as S\nfor c in {cells!r}: S.instance().run_cell(c, True)"
    output = python("-c", script, folder=tmp_path)
    assert_ran(output)
    assert "magic 77" in output
    assert "`timed` is not kept by `%%time` or `%%timeit`\nDefine it in a cell of its own." in output
    assert ":3: a kernel cannot use a list\n    x[0] = [1]\n           ^^^\n" in output


def test_doctests():
    entries = [entry.replace("\n", "\n... ") for entry in SESSION.strip().split("\n\n")]
    printed = iter(PRINTED)
    text = "".join(f">>> {entry}\n" + (f"{next(printed)}\n" if "print" in entry else "") for entry in entries)
    examples = doctest.DocTestParser().get_doctest(text, {}, "session", None, 0)
    assert tuple(doctest.DocTestRunner().run(examples)) == (0, len(entries))


def test_a_module_in_a_zip_file(tmp_path, capfd):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("zipped.py", SESSION)
    spec = zipimport.zipimporter(str(tmp_path / "code.zip")).find_spec("zipped")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    assert_ran(capfd.readouterr().out)


def test_exec_leaves_no_source():
    with pytest.raises(cb.CompileError) as caught:
        exec(SESSION, {})
    assert str(caught.value) == f"<string>:7: {NO_SOURCE}"


_FILL = "import cubepy as cb\n@cb.kernel\ndef fill(x):\n    x[cb.index()] = 1\n"


@pytest.mark.parametrize(
    "text",
    [
        _FILL.replace("\n", "\r\n").encode(),
        b"\xef\xbb\xbf" + _FILL.encode(),
        ("# coding: latin-1\n" + _FILL.replace("(x)", "(é)").replace("x[", "é[")).encode("latin-1"),
        _FILL.replace("cb\n", "cb\n\f\n# \u2028\n", 1).replace("    ", "\t").rstrip().encode(),
        b"import cubepy as cb\nif 1:\n  @cb.kernel(\n)\n  def fill(x):\n   '''a\nb'''\n# c\n   x[cb.index()] = \\\n1",
    ],
    ids=["windows lines", "byte order mark", "latin-1", "odd white space", "odd indentation"],
)
def test_files_of_any_layout(tmp_path, text):
    (tmp_path / "odd.py").write_bytes(text)
    spec = importlib.util.spec_from_file_location("odd", tmp_path / "odd.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert filled(module.fill) == [1, 1, 1]


def test_a_file_that_is_edited_after_its_import(tmp_path):
    path = tmp_path / "edited.py"
    before = modules.load(path, _FILL)
    after = modules.load(path, _FILL.replace("= 1", "= 22"))
    path.unlink()
    assert (filled(before.fill), filled(after.fill)) == ([1, 1, 1], [22, 22, 22])


_UNDECORATED = """\
import cubepy as cb
one, two = 1, 2
def fill(x):
    x[cb.index()] = sum(k + one for k in (0,)) if 1e999 - 1e999 != 0.0 else 1
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("else 1", "else 2"), ("else 1", "else 1.0"), ("!=", "=="), ("k +", "k -"), ("+ one", "+ two"), ("(x)", "(y)")],
)
def test_a_file_that_is_edited_before_the_decorator_runs(tmp_path, old, new):
    module = modules.load(path := tmp_path / "edited.py", _UNDECORATED)
    path.write_text(_UNDECORATED.replace(old, new) + "\n")
    with pytest.raises(cb.CompileError, match="has changed on disk since it was imported\nReload the module"):
        filled(cb.kernel(module.fill))


def test_an_edit_elsewhere_in_the_file_does_no_harm(tmp_path):
    module = modules.load(path := tmp_path / "edited.py", _UNDECORATED)
    path.write_text(_UNDECORATED + "def other(): pass\n")
    assert filled(cb.kernel(module.fill)) == [1, 1, 1]


@pytest.mark.parametrize("flags", [0, __future__.annotations.compiler_flag])
def test_a_selection_that_an_editor_runs(tmp_path, flags):
    (path := tmp_path / "selected.py").write_text(_FILL)
    exec(compile(_FILL.replace("import cubepy as cb", ""), path, "exec", flags), names := {"cb": cb})
    assert filled(names["fill"]) == [1, 1, 1]


def test_lambdas_that_return_constants():
    one, two, nested = cb.func(lambda v: 1), cb.func(lambda v: 2), (lambda: cb.func(lambda v: 3))()
    assert [ast.unparse(f._tree.body[0]) for f in (one, two, nested)] == ["return 1", "return 2", "return 3"]


def test_lambdas_that_share_a_line():
    first, second = cb.func(lambda v: v + 1), cb.func(lambda v: v * 10)
    third = (lambda step: cb.func(lambda v: v - step))(4)

    @cb.kernel
    def fill(x):
        x[cb.index()] = third(second(first(cb.index())))

    assert filled(fill) == [6, 16, 26]


def test_a_wrapper_is_compiled_and_not_what_it_wraps():
    def plus_one(function):
        @functools.wraps(function)
        def wrapper(v):
            return function(v) + 1

        return cb.func(wrapper)

    @plus_one
    @cb.func
    def square(v):
        return v * v

    @cb.kernel
    def fill(x):
        x[cb.index()] = square(cb.index())

    assert filled(fill) == [square(v) for v in range(3)] == [1, 2, 5]


@dataclass(frozen=True)
class Ramp:
    step: int
    __start = 5

    @cb.func
    def __at(self, i):
        return self.__start + self.step * i

    @cb.kernel
    def fill(self, x):
        x[cb.index()] = self.__at(cb.index())

    @staticmethod
    @cb.kernel
    def ones(x):
        x[cb.index()] = 1


class Mutable:
    step = 2

    @cb.kernel
    def ignores_self(self, x):
        x[cb.index()] = 3

    @cb.kernel
    def reads_self(self, x):
        x[cb.index()] = self.step


def test_methods():
    assert [filled(k) for k in (Ramp(2).fill, Ramp(-1).fill, Ramp(0).ones)] == [[5, 7, 9], [5, 4, 3], [1, 1, 1]]
    assert filled(Mutable().ignores_self) == [3, 3, 3]
    with pytest.raises(cb.CompileError, match="`self` is a Mutable, which could change"):
        filled(Mutable().reads_self)
