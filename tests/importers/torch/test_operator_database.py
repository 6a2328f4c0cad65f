"""Entries of PyTorch's own operator database. With `--exhaustive`, all that take f32, on all their samples."""

import collections

import pytest

from cubepy.errors import CubeError

pytest.importorskip("torch"), pytest.importorskip("expecttest")

from tests.importers.torch import operator_database  # noqa: E402

# One or two for each file of ops.
SAMPLE = (
    *("div.trunc_rounding", "lgamma", "cummax", "scatter_reduce.amax", "index_put", "as_strided", "linspace"),
    *("baddbmm", "nn.functional.conv_transpose1d", "nn.functional.batch_norm", "nn.functional.max_pool1d"),
)


@pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)
def test_a_sample_passes(device):
    operator_database.check(SAMPLE, most=2)


@pytest.mark.exhaustive
def test_most_pass_and_the_rest_are_refused(cpu):
    outcomes = collections.defaultdict(list)
    for name in operator_database.entries():
        try:
            operator_database.check([name])
            outcomes["passed"].append(name)
        except CubeError:
            outcomes["refused"].append(name)
        except AssertionError:
            outcomes["wrong"].append(name)
    print({outcome: len(names) for outcome, names in outcomes.items()}, "refused:", *outcomes["refused"])
    assert not outcomes["wrong"] and len(outcomes["passed"]) >= 400
