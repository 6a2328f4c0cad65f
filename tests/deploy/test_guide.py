"""The C and JavaScript of docs/deployment/players.md run, on the bundle that docs/deployment/export.md makes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from cubepy import cli
from tests import rigs, test_docs
from tests.deploy import browser, native


def block_of(language, number=0):
    blocks = test_docs.FENCED.finditer(test_docs.PAGES["players.md"].read_text(encoding="utf-8"))
    return [block[3] for block in blocks if block[2] == language][number]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The first output. The current folder then holds model.cube."""
    with cb.device("cpu"):
        test_docs.run_page(test_docs.PAGES["export.md"].read_text(encoding="utf-8"), tmp_path, monkeypatch)
        return pytest.approx(sys.modules["page"].net(cb.tensor(np.eye(1, 64)))[0, 0].item(), abs=1e-3)


def test_the_c_program_works_and_is_small(vulkan, expected):
    native.require_programs("cmake", "make", "cc", "strip")
    assert cli.main(["player", "c", "cubepy"]) == 0
    Path("CMakeLists.txt").write_text(block_of("cmake"))
    Path("app.c").write_text(block_of("c"))
    native.call("cmake", "-B", "build", f"-DCUBEPY_VULKAN_HEADERS={rigs.khronos_headers('vulkan/vulkan_core.h')}")
    native.call("cmake", "--build", "build")
    native.call("strip", "build/app")
    Path("step.c").write_text(f'#include "cubepy/cubepy.h"\n{block_of("c", 1)}')
    native.call("cc", "-fsyntax-only", "-Wall", "-Wno-unused-function", "-Werror", "step.c")
    assert Path("build/app").stat().st_size < 100_000
    assert float(subprocess.run("build/app", capture_output=True, check=True).stdout) == expected


@pytest.mark.parametrize("name", ["chromium"])
def test_the_javascript(name, expected):
    (page := browser.shared()).serve("model.cube")
    assert page.script(f"{{ {block_of('js')} return output.data[0]; }}") == expected


@pytest.mark.parametrize("name", ["chromium"])
def test_the_javascript_for_entries(name, tmp_path):
    with cb.device("cpu"):
        cb.deploy.export(
            {"step": lambda tokens: tokens * 2}, {"step": np.zeros((1, 3), np.int32)}, path := tmp_path / "decoder.cube"
        )
    (page := browser.shared()).serve(path)
    assert page.script(f"{block_of('js', 1)} return [...logits.data];") == [6, 2, 8]
