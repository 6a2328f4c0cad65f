"""The Ray adapters. `on_a_cluster.py` tests them on a real Ray, which this file keeps off the network."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.backends.driver import DISCRETE, Adapter
from cubepy.serve import RayPredictor, on_ray, ray_deployment
from tests import rigs
from tests.deploy import native
from tests.nn.serving.stand_ins import expected, rows

# A Serve replica listens on every interface, and has no setting against that. So the cluster gets a network of its own,
# which has only loopback, and processes of its own, which all end with the test.
APART = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]
SILENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is 127.0.0.1, and not that of the route outward
    "RAY_ADDRESS": "local",
}


@pytest.fixture
def with_ray():
    if importlib.util.find_spec("ray") is None:
        rigs.lacking("the Ray adapters", "run `python3 scripts/run.py install ray`")


@pytest.mark.slow
def test_on_a_cluster(with_ray):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"], capture_output=True).returncode:
        rigs.lacking("the Ray adapters on a cluster", "use Linux with user namespaces, `unshare` and `ip` (iproute2)")
    rigs.open_device("vulkan")
    with tempfile.TemporaryDirectory() as home:  # short, since it holds sockets
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        done = subprocess.run(
            [
                *APART,
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--disable-warnings",
                "--durations=4",
                Path(__file__).with_name("on_a_cluster.py"),
            ],
            cwd=rigs.ROOT,
            env=inherited | SILENT | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(rigs.ROOT)},
            capture_output=True,
            text=True,
            timeout=900,
        )
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and " passed" in done.stdout and "skipped" not in done.stdout


def test_a_predictor_adds_columns_to_a_batch(cpu):
    ragged = np.empty(2, object)
    ragged[:] = list(rows(0, 2))
    for model, options, added in [
        (expected, {"inputs": "x"}, ["output"]),
        (lambda x: (x, expected(x)), {"inputs": ["x"]}, ["output_0", "output_1"]),
        (lambda x: {"y": expected(x)}, {"inputs": ["x"]}, ["y"]),
        (lambda x: {"x": expected(x)}, {"inputs": ["x"], "outputs": "z", "batch_size": 1}, ["z"]),
    ]:
        for column in (rows(0, 2), ragged):
            found = RayPredictor(lambda model=model: model, **options)({"id": np.arange(2), "x": column})
            assert list(found) == ["id", "x", *added]
            np.testing.assert_array_equal(found[added[-1]], expected(rows(0, 2)))


def test_a_predictor_takes_rows_of_mixed_lengths(cpu):
    def model(x):
        return {"doubled": 2 * x, "sum": x.sum(1)}

    column = np.fromiter((np.arange(1, length + 1) for length in (3, 1, 4, 3, 2)), object)
    options = {"dynamic_shapes": {"x": {1: cb.Dim("length", max=4)}}, "padding": {"x": 0}}
    found = RayPredictor(lambda: model, batch_size=2, **options)({"x": column})
    assert [row.tolist() for row in found["doubled"]] == [(2 * row).tolist() for row in column]
    np.testing.assert_array_equal(found["sum"], [6, 1, 10, 6, 3], strict=True)
    with pytest.raises(ValueError, match=r"differ in shape\. Pad them to one, or pass `padding=`"):
        RayPredictor(lambda: model)({"x": column})
    with nn.Serving(model) as serving, pytest.raises(ValueError, match="builds its own Serving"):
        RayPredictor(lambda: serving, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the columns are id, x. Choose among them"),
        ({"inputs": "z"}, "the model takes z, but the columns are id, x"),
        ({"inputs": 3}, "a list of column names"),
        ({"inputs": "x", "outputs": "id"}, "already a column `id`"),
        ({"inputs": "x", "outputs": ["a", "b"]}, "must be 1 different names"),
    ],
)
def test_a_predictors_mistakes(cpu, options, message):
    with pytest.raises(cb.CubeError, match=message):
        RayPredictor(lambda: expected, **options)({"id": np.arange(2), "x": rows(0, 2)})


def test_a_replica_that_lost_its_device_asks_to_be_replaced(cpu, monkeypatch):
    replica = on_ray._Replica("model", lambda: expected, "cpu", None, {})
    replica.check_health()
    with monkeypatch.context() as patch, pytest.raises(cb.DeviceError, match="the driver was reset"):
        patch.setattr(cpu._queue, "_failure", "the driver was reset")
        replica.check_health()


def test_a_deployments_mistakes_raise_before_ray_starts(cpu, monkeypatch):
    with pytest.raises(TypeError, match="a Linear cannot travel"):
        ray_deployment(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="batch_size must be"):
        ray_deployment("model.cube", batch_size=0)
    monkeypatch.setitem(sys.modules, "ray.serve", None)
    with pytest.raises(ImportError, match=r'\[ray\]"'):
        ray_deployment("model.cube")


RUNTIME = """
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int number) {
    return number < 0 ? 101 : !snprintf(text, size, "0000:%02X:00.0", 0x3A + number);
}
"""


@pytest.mark.parametrize(
    ("assigned", "visible", "outcome"),
    [
        (0, None, "vulkan:2"),
        (1, None, "vulkan:1"),
        (5, "5", "vulkan:2"),
        ("GPU-1f", "GPU-1f", "vulkan:2"),
        (2, None, ""),
    ],
)
def test_the_assigned_gpu_is_found_by_its_address(assigned, visible, outcome, monkeypatch, tmp_path):
    native.require_programs("cc")
    (tmp_path / "runtime.c").write_text(RUNTIME)
    native.call("cc", "-shared", "-fPIC", tmp_path / "runtime.c", "-o", library := str(tmp_path / "runtime.so"))
    monkeypatch.setattr(on_ray, "_RUNTIMES", [(("absent.so", library), "cu", ("VISIBLE",))])
    monkeypatch.setitem(
        sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True, get_gpu_ids=lambda: [assigned])
    )
    if visible:
        monkeypatch.setenv("VISIBLE", visible)
    found = [Adapter("", DISCRETE, None, address) for address in ((), (0, 0x3B, 0, 0), (0, 0x3A, 0, 0))]
    monkeypatch.setattr("cubepy.runtime.device.adapters_of", lambda kind: found)
    monkeypatch.setattr("cubepy.runtime.device.device", str)
    if outcome:
        assert on_ray._device(None) == outcome
    else:
        with pytest.raises(cb.DeviceError, match=r"PCI address 0000:3C:00\.0, and Vulkan lists none"):
            on_ray._device(None)
