"""What tuning by default recovers when a GPU poses as an unknown one with 8 cores. Each run is a new process."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.results import OURS, Row, Target
from benchmarks.test_inference import DTYPES, TOLERANCES, expected, inputs, replayed, require_close
from benchmarks.timing import median_seconds
from cubepy.backends.driver import DISCRETE, Adapter
from cubepy.backends.hardware import identify

ITSELF, UNTUNED = "as itself", "untuned"


def measure(role, name, batch, dtype, small):
    """In the child."""
    cb.set_device("vulkan")
    queue = cb.device()._queue
    if role != ITSELF:
        own = queue.limits.hardware
        unknown = identify(Adapter("A GPU", DISCRETE), own.driver, cores=8, plane_sizes=own.plane_sizes)
        queue.limits = replace(queue.limits, hardware=unknown)
    run = replayed(models.build(name, DTYPES[dtype]), inputs(name, batch, dtype, small))
    start = time.perf_counter()
    if role == OURS:
        run()
    else:
        with cb.tuning(0):
            run()
    first, seconds = time.perf_counter() - start, median_seconds(run)
    with cb.profile() as profile:
        output = run()
    print(f"{role}: first call {first:.1f} s, then {seconds * 1e3:.3f} ms\n{profile}", file=sys.stderr)
    return first, seconds, output.tolist()


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
@pytest.mark.parametrize(("batch", "dtype"), [(1, "f16"), (1, "f32"), (32, "f16")], ids=["b1-f16", "b1-f32", "b32-f16"])
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_posing(name, batch, dtype, gpu, any_torch, benchmark, report, small, tmp_path, monkeypatch, pytestconfig):
    firsts, costs, wanted = {}, {}, expected(name, batch, small, any_torch)

    def run_all():
        for role in (ITSELF, UNTUNED, OURS):
            for variable in ("CUBEPY_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"):
                (folder := tmp_path / role / variable).mkdir(parents=True)
                monkeypatch.setenv(variable, str(folder))
            command = [
                sys.executable,
                "-m",
                "benchmarks.test_unknown_gpu",
                json.dumps([role, name, batch, dtype, small]),
            ]
            said = subprocess.run(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath, check=True).stdout
            firsts[role], costs[role], output = json.loads(said)
            require_close(role, np.array(output), wanted, TOLERANCES[dtype])

    benchmark.pedantic(run_all, rounds=1)
    title = f"{models.TITLES[name]}, batch {batch}, {dtype}, as an unknown GPU"
    report(Row(title, costs, [Target((ITSELF,), 0.85)]))
    first_calls = {OURS: firsts[OURS], UNTUNED: firsts[UNTUNED], "the limit": 15}
    report(Row(f"{title}, first call with empty caches", first_calls, [Target(("the limit",), 1)], "s"))


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
