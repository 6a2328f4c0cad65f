"""The benchmarks compare like with like."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_a_network_agrees_with_its_twin_and_depends_on_its_input(cpu, torch, name):
    from benchmarks.peers import twins

    arrays = models.inputs(name, 2, side=64, tokens=9)
    with cb.no_grad(), torch.no_grad():
        found = models.build(name)(*map(cb.tensor, arrays)).numpy()
        expected = twins.build(name)(*map(torch.tensor, arrays)).numpy()
    largest = np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * largest)
    assert np.abs(expected[0] - expected[1]).max() > 0.2 * largest
