"""Random kernels have the gradients that PyTorch gives in float64. On `cpu` the race checker watches both passes.

For a long run: CUBEPY_GRADIENT_PROGRAMS=2000 CUBEPY_FUZZ_SEED=1 pytest tests/tensors/autodiff/test_kernel_programs.py
--devices cpu --hypothesis-show-statistics
"""

import os

import hypothesis
import numpy as np
import pytest

import cubepy as cb
from cubepy.errors import GradientError
from tests.tensors.autodiff import kernel_programs

COUNT = int(os.environ.get("CUBEPY_GRADIENT_PROGRAMS", "0"))
SEED = int(os.environ.get("CUBEPY_FUZZ_SEED", "0"))
TOLERANCE = 2e-4
KINDS = {"forall": kernel_programs.scalar_programs, "tiles": kernel_programs.tile_programs}


def is_close(found, expected, tolerance):
    return np.all(np.abs(found - expected) <= tolerance * (1 + np.abs(expected).max()))


def check(torch, program):
    hypothesis.note(program.source)
    expected, rounded = (kernel_programs.in_torch(torch, program, dtype) for dtype in (torch.float64, torch.float32))
    # PyTorch's own float32 shows whether rounding decides a branch, or grows from turn to turn.
    hypothesis.assume(all(is_close(rounded[name], expected[name], TOLERANCE / 20) for name in expected))
    try:
        found = kernel_programs.in_cubepy(program)
    except cb.LaunchError as error:
        assert f"allows {cb.device().limits.max_buffers}" in str(error)
        hypothesis.event("refused: too many buffers")
        return
    except GradientError as error:
        assert program.launch == "tiles" and "overwrites `out`, whose old values a loop needs" in str(error)
        hypothesis.event("refused: a loop needs a tile that is overwritten")
        return
    for name in expected:
        assert is_close(found[name], expected[name], TOLERANCE), (name, found[name], expected[name])


def check_many(torch, kind, count):
    @hypothesis.seed(SEED)
    @hypothesis.settings(max_examples=COUNT or count, phases=[hypothesis.Phase.generate])
    @hypothesis.given(KINDS[kind])
    def each(program):
        check(torch, program)

    each()


@pytest.mark.parametrize(("kind", "count"), [("forall", 12), ("tiles", 3)])
def test_they_agree_with_pytorch_and_have_no_races(cpu, torch, kind, count):
    with cb.device("cpu", debug=True):
        check_many(torch, kind, count)


@pytest.mark.parametrize("kind", ["forall", pytest.param("tiles", marks=pytest.mark.exhaustive)])
def test_they_agree_with_pytorch_on_every_target(gpu, torch, kind):
    check_many(torch, kind, 1)
