"""Random tile kernels mean what they mean in CPython over NumPy. On `cpu` the race checker watches them.

For a long run: CUBEPY_TILE_PROGRAMS=2000 CUBEPY_FUZZ_SEED=1 pytest tests/dsl/test_tile_programs.py --devices cpu
"""

import os

import hypothesis
import numpy as np
import pytest

import cubepy as cb
from tests import rigs
from tests.dsl import tile_programs

COUNT = int(os.environ.get("CUBEPY_TILE_PROGRAMS", "0"))
SEED = int(os.environ.get("CUBEPY_FUZZ_SEED", "0"))


def check(program):
    kernel = tile_programs.compiled(program.source)
    expected, found = ({name: array.copy() for name, array in program.arrays.items()} for _ in range(2))
    try:
        tile_programs.run_in_numpy(program.source, program.grid, *expected.values())
    except (ValueError, IndexError):
        hypothesis.event("NumPy raises")
        with pytest.raises((cb.KernelAssertionError, cb.BoundsError)):
            kernel.tiles(*program.grid)(*found.values())
        return
    kernel.tiles(*program.grid)(*found.values())
    for name in found:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def check_many(count):
    settings = hypothesis.settings(max_examples=COUNT or count, phases=[hypothesis.Phase.generate])
    hypothesis.seed(SEED)(settings(hypothesis.given(tile_programs.programs())(check)))()


@pytest.mark.parametrize("profile", [None, "portable"])
def test_they_agree_with_numpy_and_have_no_races(cpu, profile):
    with cb.device("cpu", debug=True, profile=profile):
        check_many(5 if profile else 15)


@pytest.mark.parametrize("name", [*rigs.GPU_DEVICES, "vulkan-portable"])
def test_they_agree_with_numpy_on_every_target(name):
    with rigs.open_device(name):
        check_many(1)
