"""Tests of the library's first choices on each of the rig's GPUs. Like `checks.py`, they run only by name."""

import subprocess

import pytest

from tests.kernels.forcing import for_hardware
from tests.kernels.test_other_gpus import RDNA4, WITH_FRAGMENTS
from tests.vendor_rig import table
from tests.vendor_rig.gpus import GPUS, ROOT, command_on

EVERY_CASE = "*/f16/*", "*/f32/*"
# Under qemu, those that come closest to spilling.
TIGHTEST = "conv/f32/*", "conv-weight-gradient/f16/*", "attention128/f16/portable", "attention64/f32/native"


def require_good_choices(name, rows):
    assert not table.failures(rows), "\n".join(table.failures(rows))
    spilled = [row for row in rows if row["loop_scratch"]]
    assert not spilled, table.render(spilled)
    tiled = [row for row in rows if row["kernel"].endswith(("_matmul", "_attention"))]
    assert tiled
    for row in tiled:
        if name in ("rdna3", "rdna4", "xe2") and row["case"].endswith("/f16/native"):
            assert row["matrix"] > 0, row["case"]
        if row["kernel"].endswith("_matmul"):
            height, width, _ = row["method"].split(", ")[1].split()[1].split("x")
            assert int(height) * int(width) >= 16 * row["units"], row["method"]


@pytest.mark.parametrize("name", sorted(GPUS, key=lambda name: not GPUS[name].is_emulated))
def test_first_choices_spill_nothing_and_are_not_tiny(name):
    require_good_choices(name, table.compile_on(name, TIGHTEST if GPUS[name].is_emulated else EVERY_CASE))


@pytest.mark.parametrize("name", ["xe-lp", "adreno660"])
def test_packed_products_spill_nothing_where_registers_are_fewest(name):
    rows = table.compile_on(name, ["packed/Q4_0-1/native", "packed/Q6_K-8/native"])
    assert [(row["kernel"], row["loop_scratch"]) for row in rows] == [("packed_gemv", 0)] * 2, table.render(rows)


@pytest.mark.parametrize("name", [name for name in GPUS if not GPUS[name].is_emulated])
def test_the_tutorials_tile_kernels_spill_nothing(name):
    rows = table.compile_on(name, ["tiles/*"])
    spilled = {row["case"] for row in rows if row["loop_scratch"]}
    assert not spilled, table.render(rows)


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        *((name, "training/attention64/f16-native") for name in ("arc", "xe2")),
        *(for_hardware(name, "training/*-native") for name in GPUS if not GPUS[name].is_emulated),
    ],
)
def test_attentions_tile_kernels_spill_nothing(name, cases):
    rows = table.compile_on(name, [cases])
    assert not table.failures(rows), "\n".join(table.failures(rows))
    assert any(row["kernel"] == "key_value_gradients" for row in rows)
    assert not any(row["loop_scratch"] for row in rows), table.render(rows)


@pytest.mark.parametrize(
    ("name", "cases"), [("rdna4", "bf16/matmul"), for_hardware("rdna4", "bf16"), for_hardware("xe2", "bf16")]
)
def test_bf16_goes_to_the_matrix_units_and_spills_nothing(name, cases):
    rows = table.compile_on(name, [cases])
    assert not table.failures(rows), "\n".join(table.failures(rows))
    products = [row for row in rows if row["kernel"].endswith(("matmul", "attention", "gradient", "gradients"))]
    assert {row["case"] for row in products} == {row["case"] for row in rows}
    assert all(row["matrix"] and not row["loop_scratch"] for row in products), table.render(products)


@pytest.mark.parametrize("name", ["rdna3", "rdna4", "arc", "xe2"])
def test_the_cpu_device_poses_with_what_the_driver_reports(name, tmp_path):
    facts = "x.plane_size, x.fragments, x.bf16_fragments, x.max_shared_bytes, "
    facts += "x.hardware.registers, x.hardware.has_matrix_units"
    python, environment = command_on(name, tmp_path)
    command = [*python, "-c", f"import cubepy as cb; x = cb.device('vulkan').limits; print(({facts}))"]
    found = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120).stdout
    assert found.strip() == str(eval(facts, {"x": RDNA4 if name == "rdna4" else WITH_FRAGMENTS[name]}))
