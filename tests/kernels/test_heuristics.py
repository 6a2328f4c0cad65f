"""Choices follow the hardware record, and give right answers whatever it says."""

from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from cubepy.dsl.types import F32
from cubepy.kernels.heuristics import gemv, matmul, reductions
from cubepy.nn.functional import scaled_dot_product_attention
from cubepy.runtime.profiles import PROFILES
from tests.kernels.forcing import patched
from tests.kernels.test_attention_kernels import by_definition


def with_hardware(limits, **facts):
    return replace(limits, hardware=replace(limits.hardware, **facts))


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (cb.matmul, np.matmul, [(256, 2048), (2048, 128)]),
        (scaled_dot_product_attention, by_definition, [(1, 2, 1, 8), (1, 2, 600, 8), (1, 2, 600, 8)]),
    ],
    ids=["matmul", "decode attention"],
)
@pytest.mark.parametrize(("cores", "kernels"), [(1, 1), (132, 2)])
def test_work_is_split_only_where_cores_would_be_idle(vulkan, rng, function, reference, shapes, cores, kernels):
    arrays, fast = [rng.standard_normal(shape) for shape in shapes], cb.jit(function)
    with patched(vulkan._queue, "limits", with_hardware(vulkan.limits, cores=cores, bandwidth=25 * cores)):
        np.testing.assert_allclose(fast(*arrays).numpy(), reference(*arrays), atol=1e-3)
    assert len(fast.plan.kernels) == kernels


def test_a_phone_gets_fewer_splits_than_a_large_gpu():
    phone = PROFILES["mobile"].limits
    large = with_hardware(phone, cores=132)
    assert [gemv.split_counts(8192, 4096, limits)[0] for limits in (phone, large)] == [2, 32]
    assert [reductions.reduction_splits(4096, 256, limits) for limits in (phone, large)] == [64, 512]


def test_no_tiling_has_more_sums_than_a_unit_has_registers():
    phone = PROFILES["mobile"].limits
    for registers, most in ((64, 32), (255, 64)):
        tilings = matmul.register_tilings(with_hardware(phone, registers=registers), F32)
        assert max(tiling.unit_rows * tiling.unit_columns for tiling in tilings) == most
