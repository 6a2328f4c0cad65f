"""Choosing the suite's targets, and what becomes of one that is missing."""

import re

import pytest

from tests import rigs

PLANTED = """
def test_on_each(library_device): ...
def test_on_one(cpu): ...
def test_on_none(): ...
"""


@pytest.fixture
def run_planted(tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    (tmp_path / "test_planted.py").write_text(PLANTED)
    return lambda *arguments, **environment: rigs.run_python(
        "-m", "pytest", "-p", "no:cacheprovider", tmp_path, *arguments, **environment
    )


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("cpu,wgpu", ["test_on_each[cpu]", "test_on_each[wgpu]", "test_on_one"]),
        ("none,wgpu-opengl", ["test_on_each[wgpu-opengl]", "test_on_none"]),
    ],
)
def test_the_option_picks_whole_names(run_planted, choice, expected):
    assert re.findall("::(.*)", run_planted("--collect-only", "-q", "--devices", choice).stdout) == expected


def test_a_plain_run_takes_one_further_target_and_a_full_run_takes_all(run_planted, tmp_path, monkeypatch):
    def targets(*arguments):
        found = rigs.run_python("-m", "pytest", "-p", "no:cacheprovider", "--collect-only", "-q", *arguments).stdout
        assert "test_on_one" in found and "test_on_none" in found
        return re.findall(r"test_on_each\[(.*)]", found)

    monkeypatch.chdir(tmp_path)
    assert len(found := targets()) == 2 and found[0] == "cpu"
    assert targets("--full", "--targets", "3") == list(rigs.LIBRARY_DEVICES)
    (library := tmp_path / "tests" / "kernels").mkdir(parents=True)
    (tmp_path / "test_planted.py").rename(library / "test_planted.py")
    assert len(found := targets("--full", "--targets", "3")) == 4 and {"cpu", "vulkan", "wgpu"} < set(found)
    assert targets("--full") == list(rigs.LIBRARY_DEVICES)


def test_an_unknown_name_lists_the_choices(run_planted):
    assert "there is no 'chrome'. Choose from cpu, vulkan," in run_planted("--devices", "chrome").stderr


@pytest.mark.parametrize(("in_ci", "outcome"), [("true", "1 error"), (None, "1 skipped")])
def test_a_missing_target_fails_in_ci_and_is_explained_elsewhere(run_planted, tmp_path, in_ci, outcome):
    output = run_planted("--devices", "chromium", CI=in_ci, PATH=tmp_path).stdout
    assert outcome in output
    assert "To get it, put `chromium` on the PATH" in output


def test_the_support_page_lists_every_target():
    listed = (rigs.ROOT / "docs/reference/support.md").read_text(encoding="utf-8").partition("## The targets")[2]
    names = re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\| (`.*?) \|", listed, re.MULTILINE)))
    assert sorted(names) == sorted({*rigs.DEVICES, *rigs.LIBRARY_DEVICES})
