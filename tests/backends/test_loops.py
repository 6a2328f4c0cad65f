"""Loops give right results or an error in words, even on Debian 12's lavapipe, which has two silent faults."""

import json

import pytest

from cubepy.backends.software import has_loop_faults, loses_loop_values
from tests import rigs
from tests.backends import loops

CUT = (
    "kernel `{}` ran out of loop iterations, so its results cannot be trusted. This software driver (an old llvmpipe "
    "or lavapipe) stops loops after about 65,535 iterations in all per unit. Spread the work over more units or "
    'launches, upgrade Mesa, or use cb.device("cpu").'
)


@pytest.fixture(scope="module", params=["vulkan", "wgpu"])
def on_old_driver(request, tmp_path_factory):
    """What became of each loop, in a process whose only Vulkan driver is the one that `.ci/run` unpacks."""
    manifest = rigs.old_driver_manifest(tmp_path_factory.mktemp("driver"))
    result = rigs.run_python("-m", loops.__name__, request.param, VK_ICD_FILENAMES=manifest, VK_DRIVER_FILES=None)
    assert result.returncode == 0, result.stderr
    assert not rigs.validation_errors(result.stdout, through_wgpu=request.param == "wgpu")
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert "OpenGL" not in outcomes["device"]
    return rigs.lacking_old_driver() if outcomes["one_loop"] == ["right", "right"] else outcomes


@pytest.mark.parametrize("name", loops.LAUNCHERS)
def test_a_cut_loop_is_an_error_and_the_device_carries_on(on_old_driver, name):
    assert on_old_driver[name] == [CUT.format(name), "right"]


def test_no_wrong_result_slips_through_at_the_limit(on_old_driver):
    assert list(dict.fromkeys(on_old_driver["close"])) == ["right", CUT.format("one_loop")]


def test_long_sums_and_products_stay_within_the_limit(on_old_driver):
    assert on_old_driver["library"] == [[200_000]] * 3


def test_units_that_leave_early_keep_their_values(on_old_driver):
    assert on_old_driver["lost"] == []


def test_they_do_on_other_drivers_too(device):
    assert loops.lost_values() == []


@pytest.mark.parametrize("name", ["one_loop", "nested", "with_barrier"])
def test_other_drivers_finish(gpu, name):
    allowed = ["right", CUT.format(name)] if gpu._queue.driver.target.has_loop_faults else ["right"]
    assert loops.outcome(name, 70_000) in allowed


def test_only_old_llvmpipe_pays_for_the_check():
    assert has_loop_faults("llvmpipe (LLVM 15.0.6, 256 bits)", (0, 0))
    assert not has_loop_faults("llvmpipe (LLVM 23.1.1, 256 bits)", (26, 2))
    assert not has_loop_faults("AMD Radeon RX 6800 (RADV NAVI21)", (22, 3))


def test_only_the_drivers_that_lose_values_pay_for_an_extra_exit():
    assert loses_loop_values("SwiftShader Device (Subzero)", (5, 0))
    assert loses_loop_values("llvmpipe (LLVM 15.0.6, 256 bits)", (22, 3))
    assert not loses_loop_values("llvmpipe (LLVM 23.1.1, 256 bits)", (26, 2))
    assert not loses_loop_values("NVIDIA H100 80GB HBM3", (0, 0))
