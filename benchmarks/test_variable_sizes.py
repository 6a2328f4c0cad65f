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
WARM_UP_LENGTHS = (3, 100)
NEW_LENGTHS = (5, 10, 17, 23, 37, 58, 77, 111, 124, 173, 250, 333, 487)
NEIGHBOURS = 5


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_minilm_at_new_lengths(gpu, dtype, benchmark, report, small, monkeypatch, tmp_path):
    """Each call takes NumPy arrays and waits for its result. The warm-up starts from an empty cache of our shaders."""
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    network = models.build("minilm", getattr(cb, dtype))
    axes = {0: cb.Dim("batch", max=1 if small else 32), 1: cb.Dim("length", max=14 if small else 512)}
    variable, fixed = cb.jit(network, dynamic_shapes={"tokens": axes, "is_padding": axes}), cb.jit(network)
    warm_up_lengths, lengths = (WARM_UP_LENGTHS[:1], NEW_LENGTHS[:2]) if small else (WARM_UP_LENGTHS, NEW_LENGTHS)
    arrays = {length: models.inputs("minilm", 1, tokens=length) for length in range(1, axes[1].max + 1)}

    def call(function, length):
        with cb.no_grad():
            return function(*arrays[length]).numpy()

    warm_up = timing.seconds(lambda: [call(variable, length) for length in warm_up_lengths])
    expected = {length: [call(fixed, length) for _ in range(3)][-1] for length in lengths}
    monkeypatch.setattr(Queue, "program", None)  # so that to compile is to fail
    first, own_first = {}, {}
    if not small:
        timing.warm_up(lambda: call(fixed, lengths[0]))
    for length in lengths:  # a size is new only once, so the next few stand in for it
        pairs = [
            (
                timing.seconds(functools.partial(call, fixed, length)),
                timing.seconds(functools.partial(call, variable, n)),
            )
            for n in range(length, length + NEIGHBOURS)
        ]
        own_first[length], first[length] = map(statistics.median, zip(*pairs, strict=True))
    for length in lengths:
        np.testing.assert_allclose(call(variable, length), expected[length], atol=4e-3 if dtype == "f16" else 1e-5)
    benchmark.pedantic(call, (variable, lengths[-1]), rounds=1)
    if benchmark.disabled:
        return
    own_later, later = {}, {}
    for length in lengths:
        calls = [functools.partial(call, each, length) for each in (fixed, variable)]
        own_later[length], later[length] = timing.alternating(calls, 1 if small else 200)
    targets = [Target((FIXED,), 1 / 1.25 if gpu.kind == "vulkan" else None)]
    report(Row(f"MiniLM, {dtype}, warm-up", {OURS: warm_up, "the limit": 10}, [Target(("the limit",), 1)], "s"))
    for name, times, own in (("first call", first, own_first), ("later calls", later, own_later)):
        ranked = sorted(lengths, key={length: times[length] / own[length] for length in lengths}.get)
        for which, length in (("median", ranked[len(ranked) // 2]), ("worst", ranked[-1])):
            costs = {OURS: times[length], FIXED: own[length]}
            report(Row(f"MiniLM, {dtype}, {name} at a new length, {which} ({length})", costs, targets))
