"""The C player on portable bundles with f16 weights, beside ncnn. Both copy the input in and the output out."""

import functools
import os
import statistics

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.peers.workers import NCNN
from benchmarks.results import OURS, Row, Target
from benchmarks.test_inference import PEER_TOLERANCES, TOLERANCES, expected, inputs, others, require_close  # noqa: F401
from cubepy.deploy.format import writer
from tests.deploy import native, probes

pytestmark = pytest.mark.headline

WARM_UP, RUNS = 1000, 300


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_c_player(name, gpu, others, any_torch, benchmark, report, small, tmp_path):  # noqa: F811
    (picture,), wanted = inputs(name, 1, "f32", small), expected(name, 1, small, any_torch)
    bundle, given, result = tmp_path / "model.cube", tmp_path / "picture", tmp_path / "logits"
    cb.deploy.export(models.build(name), picture, bundle, weights="f16", profile="portable")
    picture.tofile(given)
    warm_up, runs = (1, 2) if small else (WARM_UP, RUNS)
    commands = ("load", bundle), ("set", "x", given), ("time", warm_up), ("time", runs), ("get", "output", result)
    play = functools.partial(native.play, [native.build("release"), "vulkan"], os.environ, *commands)
    answers = benchmark.pedantic(play)  # the program times its own runs
    assert not any(status for status, _ in answers), answers
    require_close(OURS, np.fromfile(result, np.float32)[None], wanted, TOLERANCES["f16"])

    costs = {OURS: statistics.median(map(float, answers[3][1].split())) / 1e3}
    for label, dtype in (("f16", np.float16), ("f32", np.float32)) if NCNN in others else ():
        others[NCNN].load(name, models.weights(name), picture, dtype)
        ((costs[f"{NCNN}, {label}"], output),) = others[NCNN].measure()
        require_close(NCNN, output, wanted, PEER_TOLERANCES[label])
    report(Row(f"{models.TITLES[name]}, C player", costs, [Target((f"{NCNN}, f16", f"{NCNN}, f32"), 1.5)]))


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_c_player_at_new_sizes(gpu, benchmark, report, small, tmp_path):
    """The steps do next to nothing, so this is the worst case for recording them again."""
    steps, runs, bundle = 200, 2 if small else RUNS, tmp_path / "steps.cube"
    bundle.write_bytes(b"".join(writer.encode(probes.with_work(probes.contents(), 1, repeats=steps))))
    np.ones(96, np.int32).tofile(x := tmp_path / "x")
    np.ones(1, np.int8).tofile(y := tmp_path / "y")
    sets = ("shape", "y", "1"), ("set", "y", y), ("shape", "x", "1,96"), ("set", "x", x)
    timed = ("time", runs), ("time", runs), ("vary", runs, 32), ("get", "total", total := tmp_path / "total")
    play = functools.partial(
        native.play, [native.build("release"), "vulkan"], os.environ, ("open", bundle), *sets, *timed
    )
    answers = benchmark.pedantic(play)
    assert not any(status for status, _ in answers), answers
    added = steps * (3 * (runs + 1) - runs // 2 * (np.arange(96) >= 64))  # each command runs once more than it times
    np.testing.assert_array_equal(np.fromfile(total, np.int32), probes.START[:96] + added)
    same, new = (statistics.median(map(float, text.split())) / 1e3 for _, text in answers[-3:-1])
    report(Row(f"{steps} steps at new sizes, C player", {OURS: new, "at the same sizes": same}, []))
