"""`cubepy doctor` tells what works, what is wrong and what is missing, and outlives a driver that crashes."""

import pytest

from cubepy import cli
from cubepy.cli import doctor, self_test, speed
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


def test_speed_is_measured_on_gpus_alone_and_in_an_empty_cache(run, monkeypatch):
    status, report = run("--kind", "cpu", "--speed")
    assert status == 0 and "self-test: passed" in report and "Untuned" not in report
    child = "import os, sys; print(sys.argv[1], os.listdir(os.environ['CUBEPY_CACHE_DIR']))"
    monkeypatch.setattr(doctor, "_CHILD", child)
    assert "vulkan speed []" in run("--kind", "vulkan", "--speed")[1]


def test_the_table_of_speeds(vulkan, monkeypatch, capfd):
    shapes = [[(4096,)] * 2, [(1, 64), (64, 8)], [(1, 64), (63, 8)], [(1, 1, 2, 2), (1, 1, 3, 3)], [(1, 1, 1, 4)] * 3]
    cases = {name: case._replace(shapes=s) for (name, case), s in zip(speed.CASES.items(), shapes, strict=True)}
    monkeypatch.setattr(speed, "CASES", cases)
    monkeypatch.setattr(speed, "_ROUND_SECONDS", 1e-3)
    monkeypatch.setattr(speed, "_TUNING_SECONDS", 0)
    monkeypatch.setattr(doctor, "SOFTWARE", None)
    monkeypatch.setattr(self_test, "CHECKS", {})
    assert doctor.examine("vulkan", "speed") == 0
    rows = [line.split("|")[1:-1] for line in capfd.readouterr().out.splitlines() if line.startswith("|")][2:12]
    assert [row[0].strip() for row in rows[::2]] == list(cases) and {len(row) for row in rows} == {4}
    assert "GB/s" in rows[0][2] and "ShapeError" in rows[4][2]
    assert all("GFLOP/s" in cell for row in rows[2:4] + rows[6:] for cell in row[2:])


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
