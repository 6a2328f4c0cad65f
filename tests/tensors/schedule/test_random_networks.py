"""Layers that follow one another in any order, on any layout, agree with PyTorch."""

import pytest

from tests.tensors.schedule.random_networks import check


@pytest.mark.parametrize("seed", range(24))
def test_on_numpy(seed, cpu, torch):
    check(seed, torch)


@pytest.mark.parametrize("seed", [1, 2])
def test_on_kernels(seed, vulkan, torch):
    check(seed, torch)
