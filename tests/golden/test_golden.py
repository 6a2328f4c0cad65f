"""The emitters' output is under review: after a change to it, run `python -m tests.golden` and read the diff."""

import shutil

import numpy as np
import pytest

import cubepy as cb
from tests import rigs
from tests.golden import kernels, shaders


@pytest.mark.parametrize("file", shaders.FILES)
def test_the_shader_is_the_one_that_was_reviewed(file):
    if file.endswith(".spvasm") and shutil.which("spirv-dis") is None:
        rigs.lacking("the golden SPIR-V", rigs.GET_TOOLS)
    assert shaders.render(file) == (shaders.FOLDER / file).read_text("utf-8"), __doc__


def test_no_golden_file_has_lost_its_kernel():
    assert sorted(path.name for path in shaders.FOLDER.iterdir()) == sorted(shaders.FILES)


@pytest.mark.parametrize("name", [name for name in kernels.LAUNCHES if name != "tile_product"])
def test_the_golden_kernels_run_as_on_the_cpu(gpu, rng, name):
    """Small whole numbers keep every float result exact. The fragment tests run the last kernel's operations."""
    launcher, *arguments = kernels.LAUNCHES[name]
    inputs = [rng.integers(0, 64, a.shape).astype(a.dtype) if isinstance(a, np.ndarray) else a for a in arguments]

    def results():
        copies = [a.copy() if isinstance(a, np.ndarray) else a for a in inputs]
        launcher(*copies)
        return [a.tolist() for a in copies if isinstance(a, np.ndarray)]

    with cb.device("cpu"):
        expected = results()
    with rigs.needing(gpu, *["planes"] * (name == "plane_totals")):
        assert results() == expected
