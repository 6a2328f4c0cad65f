"""Runs every Python block of the README and the docs.

A page's blocks run in order and share their names. An `output` block holds all that the Python block before it
prints, and then the cubepy error that ends it, if one does. Errors name the block `example.py`.

With `CUBEPY_RELEASE_DOCS` set to a checkout of an earlier release, its user pages run on today's code instead.
"""

import contextlib
import importlib
import io
import math
import operator
import os
import re
import sys
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

import pytest

import cubepy as cb
from cubepy.dsl import intrinsics
from cubepy.dsl.frontend import arrays, context, messages
from scripts import api_reference
from tests import rigs


def pages_of(root):
    paths = [root / "README.md", *sorted(root.glob("CHANGELOG.md")), *sorted((root / "docs").rglob("*.md"))]
    pages = {path.name: path for path in paths}
    assert len(pages) == len(paths), "two pages have the same file name"
    return pages


def is_for_contributors(path):
    return path.parent.name == "internals" or path.name == "architecture.md"


PAGES = pages_of(rigs.ROOT)
# What these show must hold on every device. The rest run on `cpu`.
KERNEL_PAGES = ("tutorial.md", "language.md", "departures.md", "glossary.md", "math.md", "extending.md")
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    line: int
    code: str
    output: str | None = None


def examples_in(text):
    examples = []
    for block in FENCED.finditer(text):
        language, body = block[2], textwrap.dedent(block[3])
        if language in ("python", "py"):
            examples.append(Example(text.count("\n", 0, block.start()) + 1, body))
        elif language == "output":
            examples[-1] = examples[-1]._replace(output=body)
    return examples


def run_page(text, folder, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # where dataclasses look for names
    monkeypatch.chdir(folder)
    for line, code, output in examples_in(text):
        path = folder / f"line_{line}" / "example.py"  # kernels need their source in a file
        path.parent.mkdir()
        path.write_text(code, encoding="utf-8")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(compile(code, str(path), "exec"), vars(module))
                cb.device().sync()
            except ModuleNotFoundError as error:
                if error.name not in ("torch", "transformers"):
                    raise
                rigs.lacking("the docs that need PyTorch", "run `python3 scripts/run.py install peers`")
            except OSError as error:
                if "huggingface.co" not in str(error):
                    raise
                rigs.lacking("the docs that download a model", "let this machine reach Hugging Face")
            except cb.CubeError as error:
                if missing := re.match(r"there is no (vulkan device|wgpu device|device '(vulkan|wgpu)')", str(error)):
                    rigs.lacking(f"the docs that need the {missing[2] or missing[1]}", rigs.GET_DRIVER)
                if output is None:
                    raise
                print(f"{type(error).__name__}: {error}")
        assert output in (None, printed.getvalue()), f"the block on line {line} prints:\n{printed.getvalue()}"


def pages_to_run():
    if release := os.environ.get("CUBEPY_RELEASE_DOCS"):
        pages = pages_of(Path(release).resolve())
        return {page: path for page, path in pages.items() if not is_for_contributors(path)}
    return PAGES


PAGES_TO_RUN = pages_to_run()
RUNS = [
    (page, device)
    for page, path in PAGES_TO_RUN.items()
    if examples_in(path.read_text(encoding="utf-8"))
    for device in (rigs.LIBRARY_DEVICES if page in KERNEL_PAGES else ["cpu"])
]


@pytest.mark.parametrize(("page", "device"), RUNS)
def test_the_code_runs_and_prints_what_the_page_says(page, device, tmp_path, monkeypatch):
    # As the default, and not by `with`, so that a page can call `set_device`.
    monkeypatch.setattr(importlib.import_module("cubepy.runtime.device"), "_default", rigs.open_device(device))
    run_page(PAGES_TO_RUN[page].read_text(encoding="utf-8"), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("```python\nprint(1)\n```\n\n```output\n2\n```\n", AssertionError),
        ("- In a list:\n\n  ```python\n  undefined\n  ```\n", NameError),
        ("```python\nimport cubepy\ncubepy.index()\n```\n", cb.CompileError),
    ],
)
def test_a_wrong_page_fails(text, failure, cpu, tmp_path, monkeypatch):
    with pytest.raises(failure):
        run_page(text, tmp_path, monkeypatch)


def prose(path):
    return FENCED.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(PAGES[page]))):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def test_the_index_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(\w+/(.*?)\)", prose(PAGES["index.md"]), re.MULTILINE)
    assert sorted(listed) == sorted(PAGES.keys() - {"README.md", "CHANGELOG.md", "index.md"})


@pytest.mark.parametrize("page", PAGES)
def test_every_name_in_the_prose_exists(page):
    # The first column of this page's tables is PyTorch's.
    text = re.sub(r"^\|[^|]*", "", prose(PAGES[page]), flags=re.M) if page == "pytorch.md" else prose(PAGES[page])
    for name in re.findall(r"\b(?:cb|nn)(?:\.(?!md\b)\w+)+", text):
        operator.attrgetter(name.removeprefix("cb."))(cb)


@pytest.mark.parametrize("page", [page for page, path in PAGES.items() if is_for_contributors(path)])
def test_every_file_that_the_internals_name_exists(page):
    for name in re.findall(r"`([\w/]+\.(?:py|txt)|\w+/[\w/]*)`", prose(PAGES[page])):
        folders = (rigs.ROOT / top for top in ("cubepy", "tests", "scripts"))
        assert (rigs.ROOT / name).exists() or any(any(folder.rglob(name)) for folder in folders), name


def test_the_api_reference_is_current():
    is_current = PAGES["api.md"].read_text(encoding="utf-8") == api_reference.page()
    assert is_current, "run `python scripts/api_reference.py`"


def test_the_reference_has_every_intrinsic():
    names = {re.sub("_[XYZ]$", "", name) for name in cb.__all__ if name in vars(intrinsics).keys() - vars(cb.errors)}
    assert names <= set(re.findall(r"\w+", prose(PAGES["language.md"])))


def test_the_reference_states_the_compilers_limits():
    section = prose(PAGES["language.md"]).partition("## Limits")[2]
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|$", section, re.MULTILINE)]
    assert stated == [
        context.MAX_UNROLL,
        context.MAX_EXPANDED_STATEMENTS,
        context.MAX_EXPANDED_EXPRESSIONS,
        context.MAX_CALL_DEPTH,
        context.MAX_NESTING,
        arrays.MAX_LOCAL_ELEMENTS,
        messages.MAX_PRINT_VALUES,
        messages.MAX_FAULT_VALUES,
        cb.i32.highest,
    ]


DEPARTURES = re.findall(
    r"^\| `(.*?)` \| `([nx]) = (.*?)` \| `(.*?)` \| `(.*?)` \|", prose(PAGES["departures.md"]), re.MULTILINE
)
DEPARTURE = """
```python
import math
import cubepy as cb
@cb.kernel
def show({name}):
    print({expression})
show.forall(1)({value})
```
```output
{result}
```
"""


@pytest.mark.parametrize(("expression", "name", "value", "in_python", "result"), DEPARTURES)
def test_the_table_of_departures(device, expression, name, value, in_python, result, tmp_path, monkeypatch):
    try:
        found = str(eval(f"(lambda {name}: {expression})({value})", {"math": math}))
    except (ArithmeticError, TypeError, ValueError) as error:
        found = type(error).__name__
    assert found == in_python != result
    run_page(DEPARTURE.format(name=name, expression=expression, value=value, result=result), tmp_path, monkeypatch)
