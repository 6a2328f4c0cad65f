"""Adapters train over frozen, packed weights."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import llm
from cubepy.llm.projection import Projection
from examples import lora
from tests import rigs
from tests.llm import tiny

LESSONS = [("a", "hello"), ("the user", "no")]


@pytest.mark.slow
def test_the_example_teaches_answers_and_leaves_the_weights(cpu, tmp_path):
    cb.seed(0)
    model = llm.load(tiny.write_folder(tmp_path), weights="int4")
    frozen = {id(each): each.tolist() for each in model.parameters()}
    lora.add_adapters(model, rank=8)
    assert lora.answer(model, "a") != "hello"
    losses = list(lora.train(model, lora.as_batch(model.tokenizer, LESSONS), steps=80, rate=0.01))
    assert losses[-1] < losses[0] / 5
    assert [lora.answer(model, question) for question, _ in LESSONS] == ["hello", "no"]
    assert all(frozen[id(each)] == each.tolist() for each in model.parameters() if id(each) in frozen)


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_gradients_of_any_size_pass_through_frozen_f16(cpu, rng, size):
    weight, x, upstream = (rng.standard_normal(shape, np.float32) for shape in ((5, 32), (3, 32), (3, 5)))
    layer, tracked = Projection.from_pretrained(weight, dtype=cb.f16), cb.tensor(x, requires_grad=True)
    gradients = (layer(tracked) * (upstream * np.float32(size))).sum().backward()
    np.testing.assert_allclose(gradients[tracked].numpy() / size, upstream @ weight, atol=0.01)


@pytest.mark.exhaustive
def test_adapters_are_exported(cpu, tmp_path):
    cb.seed(0)
    model = llm.load(tiny.write_folder(tmp_path), weights="int4")
    lora.add_adapters(model, rank=8)
    list(lora.train(model, lora.as_batch(model.tokenizer, LESSONS), steps=80, rate=0.01))
    model.export(tmp_path / "taught.cube", profile="mobile")
    with rigs.open_device("vulkan"):
        assert lora.answer(llm.load_bundle(tmp_path / "taught.cube"), "a") == "hello"
