"""One plan for all lengths, beside a plan that was made for each."""

import functools
import statistics

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models, timing
from benchmarks.results import OURS, Row, Target
from cubepy.runtime.queue import Queue

FIXED = "a plan for that length"
WARM_UP_LENGTHS = (1, 3, 10, 20, 50, 100, 200, 300, 400, 512)
NEW_LENGTHS = (5, 9, 14, 23, 37, 58, 77, 111, 128, 173, 250, 333, 487)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_minilm_at_new_lengths(gpu, dtype, benchmark, report, small, monkeypatch, tmp_path):
    """Each call takes NumPy arrays and waits for its result. The warm-up starts from an empty cache of our shaders."""
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    network = models.build("minilm", getattr(cb, dtype))
    axes = {0: cb.Dim("batch", max=1 if small else 32), 1: cb.Dim("length", max=9 if small else 512)}
    variable, fixed = cb.jit(network, dynamic_shapes={"tokens": axes, "is_padding": axes}), cb.jit(network)
    warm_up_lengths, lengths = (each[:2] if small else each for each in (WARM_UP_LENGTHS, NEW_LENGTHS))
    arrays = {length: models.inputs("minilm", 1, tokens=length) for length in (*warm_up_lengths, *lengths)}

    def call(function, length):
        with cb.no_grad():
            return function(*arrays[length]).numpy()

    warm_up = timing.seconds(lambda: [call(variable, length) for length in warm_up_lengths])
    expected = {length: [call(fixed, length) for _ in range(3)][-1] for length in lengths}
    monkeypatch.setattr(Queue, "program", None)  # so that to compile is to fail
    first = {}
    for length in lengths:
        if not small:
            timing.warm_up(lambda length=length: (call(fixed, length), call(variable, warm_up_lengths[2])))
        first[length] = timing.seconds(lambda length=length: call(variable, length))
    for length in lengths:
        np.testing.assert_allclose(call(variable, length), expected[length], atol=4e-3 if dtype == "f16" else 1e-5)
    benchmark.pedantic(call, (variable, lengths[-1]), rounds=1)
    if benchmark.disabled:
        return
    own, later = {}, {}
    for length in lengths:
        calls = [functools.partial(call, each, length) for each in (fixed, variable)]
        pairs = [list(map(timing.seconds, calls)) for _ in range(1 if small else 200)]
        own[length], later[length] = map(statistics.median, zip(*pairs, strict=True))
    targets = [Target((FIXED,), 1 / 1.25 if gpu.kind == "vulkan" else None)]
    report(Row(f"MiniLM, {dtype}, warm-up", {OURS: warm_up, "the limit": 10}, [Target(("the limit",), 1)], "s"))
    for name, times in (("first call", first), ("later calls", later)):
        ranked = sorted(lengths, key=lambda length, times=times: times[length] / own[length])
        for which, length in (("median", ranked[len(ranked) // 2]), ("worst", ranked[-1])):
            costs = {OURS: times[length], FIXED: own[length]}
            report(Row(f"MiniLM, {dtype}, {name} at a new length, {which} ({length})", costs, targets))
