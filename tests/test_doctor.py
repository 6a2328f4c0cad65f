"""`cubepy doctor` tells what works, what is wrong and what is missing, and outlives a driver that crashes."""

import pytest

from cubepy import cli
from cubepy.cli import doctor, self_test
from tests import rigs


@pytest.fixture
def run(monkeypatch, capfd):
    monkeypatch.syspath_prepend(rigs.ROOT)
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "")
    return lambda *arguments: (cli.main(["doctor", *arguments]), capfd.readouterr().out)


def test_a_device_is_described_and_tested(vulkan, run, monkeypatch):
    monkeypatch.setenv("CUBEPY_SERVE_TOKEN", "a secret")
    status, report = run("--kind", "vulkan")
    assert status == 0, report
    for fact in (vulkan.name, ", Vulkan 1.", f"{vulkan.limits.max_units:,} units", *vulkan.features, "numpy 2."):
        assert fact in report
    assert f"kernels chosen for: {vulkan.limits.hardware.cores} cores" in report
    assert "self-test: passed" in report and "secret" not in report


def test_a_missing_driver_is_no_failure_unless_it_was_asked_for(run, monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, "none.json")
    monkeypatch.setattr(doctor.devices, "KINDS", ("vulkan", "cpu"))
    monkeypatch.setenv("CUBEPY_DEVICE", "cpu")
    status, report = run()
    assert status == 0 and "default: cpu" in report and "self-test: passed" in report
    assert "there is no vulkan device" in report and "VK_DRIVER_FILES=none.json" in report
    assert run("--kind", "vulkan")[0] == 1


@pytest.mark.parametrize(
    ("child", "seconds", "fate"),
    [("os._exit(9)", 60, "crashed (status 9)"), ("time.sleep(60)", 1, "gave no answer in 1 s")],
)
def test_a_driver_that_crashes_or_hangs(run, monkeypatch, child, seconds, fate):
    monkeypatch.setattr(doctor, "_CHILD", f"import os, time; {child}")
    monkeypatch.setattr(doctor, "_SECONDS", seconds)
    status, report = run("--kind", "wgpu")
    assert status == 1 and f"wgpu:\n  FAILED: the process {fate}" in report


def test_a_device_that_gives_zeros_fails_each_check(cpu, monkeypatch, capfd):
    monkeypatch.setattr(cpu._queue.driver, "read", lambda requests: [array.fill(0) for _, array in requests])
    assert doctor.examine("cpu")
    assert capfd.readouterr().out.count("FAILED") == len(self_test.CHECKS)
