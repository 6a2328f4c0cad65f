"""The rig's tests. They take minutes, so the file's name keeps them out of the suite, and `.ci/run` names it."""

import re
import subprocess

import pytest

import cubepy as cb
from tests.deploy import models, native, players
from tests.vendor_rig import maxima, table
from tests.vendor_rig.gpus import GPUS, ROOT, command_on

ADRENOS = [name for name, gpu in GPUS.items() if gpu.driver == "freedreno"]
ADVICE = "maximum of signed integers.* Install Mesa 26.2.6 or later, or "


def require_the_fault(rows):
    """Debian replaces its backport of Mesa from time to time."""
    version = re.search(r"Mesa (\d+)\.(\d+)\.(\d+)", rows[0]["driver"]).groups()
    if tuple(map(int, version)) >= (26, 2):
        pytest.skip(f"not tested: Turnip's wrong maxima, which were seen only in 26.1. This is {rows[0]['driver']}.")


@pytest.fixture(scope="module")
def faulty_adreno():
    require_the_fault(table.compile_on(ADRENOS[0], ["maxima/max"]))
    return ADRENOS[0]


@pytest.mark.parametrize("name", sorted(GPUS, key=lambda name: not GPUS[name].is_emulated))
def test_every_kernel_compiles_and_keeps_its_stores(name):
    rows = table.compile_on(name)
    assert not table.failures(rows), "\n".join(table.failures(rows))
    # A new release may change the listings, and then what is read from them must not quietly become zero.
    products = [row for row in rows if row["case"].startswith("matmul/") and "matmul" in row["kernel"]]
    assert products and all(row["registers"] > 0 and row["multiply_adds"] >= 16 for row in products)
    assert all(row["matrix"] > 0 for row in rows if row["kernel"].startswith("fragment_") and name.startswith("rdna"))


@pytest.mark.parametrize("name", ADRENOS)
def test_adreno_loses_stores_without_the_workaround(name):
    rows = table.compile_on(name, ["maxima", "bundle/maxima"], has_workaround=False)
    require_the_fault(rows)
    lost = [row["kernel"] for row in rows if "lost its stores" in row.get("error", "")]
    assert sorted(lost) == sorted(2 * [kernel.__name__ for kernel in maxima.KERNELS.values()])


def error_of(script, name, scratch):
    python, environment = command_on(name, scratch)
    command = [*python, "-c", f"import cubepy as cb; from tests.deploy import models; {script}"]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120).stderr


def test_python_refuses_an_older_bundle_there(faulty_adreno, tmp_path):
    error = error_of("cb.deploy.load(models.FORMAT_1, 'vulkan')", faulty_adreno, tmp_path)
    assert re.search(f"DeviceError: .*{ADVICE}export the bundle again", error)


def test_a_raw_kernel_is_refused_there(faulty_adreno, tmp_path):
    source, code = tmp_path / "raw.comp", tmp_path / "raw.spv"
    source.write_text(
        "#version 450\nlayout(local_size_x = 64) in; layout(binding = 0) buffer B { int x[]; };\n"
        "void main() { x[0] = max(int(gl_LocalInvocationIndex), 64); }"
    )
    native.call("glslang", "-V", "--target-env", "vulkan1.1", source, "-o", code)
    script = f"cb.raw_kernel(open({str(code)!r}, 'rb').read())[1](x := cb.tensor([0], device='vulkan')); x.numpy()"
    assert re.search(f"DeviceError: .*{ADVICE}write it with", error_of(script, faulty_adreno, tmp_path))


def test_the_c_player_refuses_an_older_bundle_there_and_loads_it_once_exported_again(faulty_adreno, tmp_path):
    with cb.device("cpu"):
        cb.deploy.export(models.small(), tuple(models.small_inputs(2).values()), new := tmp_path / "new.cube")
    player, environment = command_on(faulty_adreno, tmp_path, native.build("release"))
    (status, text), loaded = native.play([*player, "vulkan"], environment, ("load", models.FORMAT_1), ("load", new))
    assert players.CODES[status] == "unsupported" and re.search(f"{ADVICE}export the bundle again", text)
    assert loaded == (0, "")
