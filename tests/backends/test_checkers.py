"""The suite trusts silence from `spirv-val` and the validation layer, so each must catch a planted fault."""

import os
import shutil

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from cubepy.backends.spirv import spec, tables
from cubepy.backends.vulkan import api
from cubepy.dsl.ir import Op
from cubepy.dsl.types import Kind
from tests import rigs


@pytest.fixture
def spirv_val():
    if shutil.which("spirv-val") is None:
        rigs.lacking("any SPIR-V with spirv-val", rigs.GET_TOOLS)


@pytest.fixture
def layer():
    if "VK_LAYER_KHRONOS_validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""):
        rigs.lacking("any Vulkan call with the validation layer", rigs.GET_TOOLS)


@pytest.fixture
def floats_added_as_integers(monkeypatch):
    monkeypatch.setitem(tables.DIRECT[Op.ADD], Kind.FLOAT, spec.Opcode.IAdd)


@cb.kernel
def add_one(x: Array[f32], y: Array[f32]):
    y[cb.index()] = x[cb.index()] + 1


def test_spirv_val_sees_what_is_emitted(spirv_val, floats_added_as_integers):
    with pytest.raises(AssertionError, match=r"(?s)spirv-val refuses kernel add_one.*IAdd"):
        add_one.forall(4).emit("spirv", np.zeros(4, np.float32), np.zeros(4, np.float32))


def test_spirv_val_sees_what_a_device_is_given(spirv_val, floats_added_as_integers, vulkan):
    @cb.kernel
    def never_cached(x: Array[f32]):
        x[0] += 2

    with pytest.raises(AssertionError, match="spirv-val refuses kernel never_cached"):
        never_cached.forall(1)(np.zeros(1, np.float32))


def test_the_layer_sees_a_wrong_call(layer, vulkan, capfd):
    functions = vulkan._queue.driver._device
    buffer = functions.create("Buffer", size=256, usage=0)
    functions.DestroyBuffer(functions.owner, buffer, api.NULL)
    assert "usage" in "".join(rigs.validation_errors(capfd.readouterr().out))


def test_the_layer_sees_a_missing_barrier(layer, vulkan, capfd, monkeypatch):
    x, y, z = cb.tensor(np.zeros(4)), cb.tensor(np.zeros(4)), cb.tensor(np.zeros(4))
    add_one.forall(4)(x, y)
    add_one.forall(4)(x, z)
    vulkan.sync()
    with monkeypatch.context() as patch:
        patch.setattr(vulkan._queue.driver._device, "CmdPipelineBarrier", lambda *arguments: None)
        add_one.forall(4)(x, y)
        add_one.forall(4)(y, z)
    vulkan.sync()
    assert "READ-AFTER-WRITE" in "".join(rigs.validation_errors(capfd.readouterr().out))


PLANTED_TEST = """
from cubepy.backends.vulkan import api
from tests.conftest import *

def test_with_a_wrong_call(vulkan):
    functions = vulkan._queue.driver._device
    functions.DestroyBuffer(functions.owner, functions.create("Buffer", size=256, usage=0), api.NULL)
"""


def test_a_complaint_of_the_layer_fails_the_test_that_caused_it(layer, vulkan, tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED_TEST)
    result = rigs.run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", tmp_path)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "VUID-VkBufferCreateInfo" in result.stdout
