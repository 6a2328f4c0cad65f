"""The pretrained bundle of examples/ship_resnet.py: its size, its accuracy, and its answers in every player.

It needs the suite's rigs and no GPU. `-s` shows the figures.
"""

import numpy as np
import pytest
from skimage import data

import cubepy as cb
from cubepy.quantize.report import deviation
from examples import ship_resnet
from tests import rigs
from tests.deploy import players

PHOTOGRAPHS = ("chelsea", "coffee", "astronaut", "rocket")


@pytest.fixture(scope="module")
def calls():
    return [{"pixels": ship_resnet.pixels_of(getattr(data, name)())} for name in PHOTOGRAPHS]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with cb.device("cpu"):
        print(ship_resnet.export(path := tmp_path_factory.mktemp("resnet") / "model.cube"))
    return path


@pytest.fixture(scope="module")
def from_python(path, calls):
    bundle = cb.deploy.load(path, rigs.open_device("vulkan"))
    return [bundle(**inputs) for inputs in calls]


def test_size_and_accuracy(path, calls, from_python):
    assert path.stat().st_size < 10_000_000
    with cb.device("cpu"), cb.no_grad():
        model = ship_resnet.Classifier()
        originals = [model(cb.tensor(inputs["pixels"])).numpy() for inputs in calls]
    for name, found, original in zip(PHOTOGRAPHS, from_python, originals, strict=True):
        print(name, found.argmax(), original.argmax(), error := deviation(found, original))
        assert found.argmax() == original.argmax() and error.cosine > 0.98


@pytest.mark.parametrize("name", players.ON_THIS_MACHINE)
def test_each_player_agrees_with_python(name, path, calls, from_python):
    found = [outputs["output"] for outputs in players.find(name).run(path, calls)]
    print(name, deviation(np.array(found), np.array(from_python)))
    np.testing.assert_allclose(found, from_python, rtol=0, atol=1e-3)
