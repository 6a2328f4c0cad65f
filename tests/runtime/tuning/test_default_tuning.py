"""On a GPU with no measured defaults, plans are tuned unasked: once, and with no other effect."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.backends.driver import DISCRETE, SOFTWARE, Adapter
from cubepy.backends.hardware import identify, lacks_measured_defaults
from cubepy.kernels.heuristics import matmul as heuristics
from cubepy.kernels.matmul.operands import Axis, Matrices
from cubepy.kernels.matmul.problem import Problem, Sizes
from cubepy.runtime.profiles import PROFILES
from cubepy.runtime.tuning import library, results, trials
from tests.kernels.forcing import forget_schedules
from tests.runtime.tuning.test_tuning import forget_in_memory, nothing_tuned  # noqa: F401

UNKNOWN = identify(Adapter("A GPU", DISCRETE), "a driver", cores=8)
H100 = identify(Adapter("NVIDIA H100", DISCRETE), "a driver")


@pytest.fixture
def tried(vulkan, monkeypatch):
    """Poses as an unknown GPU, on which the last of two candidates is the quicker. Lists the trials' problems."""
    problems, shortlist = [], library.shortlist

    def time(self, candidate, runs):
        problems.append(self.problem)
        return [1 / (1 + self.candidates.index(candidate))]

    monkeypatch.setattr(vulkan._queue, "limits", replace(vulkan.limits, hardware=UNKNOWN))
    monkeypatch.setattr(library, "DEFAULT_SECONDS", 600)
    monkeypatch.setattr(library, "_FEWEST_FLOPS", 1)
    monkeypatch.setattr(library, "shortlist", lambda *given: shortlist(*given)[:2])
    monkeypatch.setattr(trials.Autotuner, "_time", time)
    forget_schedules()
    return problems


def winners():
    return {problem: winner for table in results.everything().values() for problem, winner in table.items()}


def test_only_real_gpus_of_other_families_are_tuned():
    software = identify(Adapter("llvmpipe", SOFTWARE), "a driver")
    assert lacks_measured_defaults(UNKNOWN)
    assert not any(map(lacks_measured_defaults, [H100, software, *(p.limits.hardware for p in PROFILES.values())]))


def test_the_winner_runs_and_nothing_else_changes(tried, rng, capfd, monkeypatch):
    a, b, calls = rng.standard_normal((32, 256)), rng.standard_normal((256, 32)), []

    def function(a, b):
        calls.append(1)
        return a @ b, cb.uniform((4,))

    def run():
        cb.seed(1)
        with cb.profile() as profile:
            product, numbers = cb.jit(function)(a, b)
        np.testing.assert_allclose(product.numpy(), a @ b, atol=1e-4)
        return [each.detail for each in profile.dispatches if each.flops], [*numbers.numpy(), *cb.uniform((4,)).numpy()]

    with cb.tuning(0):
        default, numbers = run()
    assert not tried and not capfd.readouterr().err
    tuned, same_numbers = run()
    (winner,) = winners().values()
    assert tuned == [f"32x32x256, {winner.candidate}"] != default and same_numbers == numbers and len(calls) == 2
    assert "cb.tuning(0)" in capfd.readouterr().err
    tried.clear()
    forget_in_memory(monkeypatch)
    forget_schedules()
    assert run()[0] == tuned and not tried and not capfd.readouterr().err


def test_the_largest_comes_first_and_the_rest_are_not_tried_later(tried, monkeypatch):
    monkeypatch.setattr(library, "DEFAULT_SECONDS", 1e-9)
    operands = [cb.ones(shape) for shape in ((32, 64), (64, 32), (32, 256), (256, 32))]
    for _ in range(2):
        forget_schedules()
        small, large = cb.jit(lambda a, b, c, d: (a @ b, c @ d))(*operands)
        assert (small.numpy() == 64).all() and (large.numpy() == 256).all()
        assert len(tried) == 1 and "'256/16'" in tried[0]
    assert [winner.is_final for winner in winners().values()] == [False, False]


def test_attention_is_tuned(tried, rng):
    q, k, v = rng.standard_normal((3, 1, 8, 128, 4))
    found = cb.jit(nn.functional.scaled_dot_product_attention)(q, k, v).numpy()
    weights = np.exp(q @ k.swapaxes(2, 3) / 2)
    np.testing.assert_allclose(found, weights / weights.sum(3, keepdims=True) @ v, atol=1e-5)
    assert len(tried) == 2 and tried[0].startswith("attention")


def test_predict_tunes_but_eager_ops_and_export_do_not(tried, rng, tmp_path):
    model, x = nn.Linear(256, 32), rng.standard_normal((32, 256)).astype(np.float32)
    expected = x @ model.weight.numpy().T + model.bias.numpy()
    model(cb.tensor(x)).numpy()
    cb.deploy.export(model, x, tmp_path / "model.cubepy")
    assert not tried
    found = nn.compile(model).predict(np.tile(x, (32, 1)), batch_size=32)
    np.testing.assert_allclose(found, np.tile(expected, (32, 1)), atol=1e-4)
    assert tried


@pytest.mark.parametrize("dtype", [cb.f16, cb.f32])
@pytest.mark.parametrize("shape", [(3136, 64, 576), (196, 256, 2304), (49, 512, 4608), (128, 384, 1536)])
def test_the_shortlist_recovers_from_a_wrong_core_count(vulkan, monkeypatch, dtype, shape):
    """By the cost model of an H100, for layers of ResNet-18 and MiniLM."""
    monkeypatch.setattr(Problem, "result_dtype", dtype)
    a, b = (Matrices(None, 0, (), (), outer, shape[2], 1, Axis.DEPTH, 8) for outer in shape[:2])
    problem, fragments = Problem(Sizes(1, *shape, shape[2], False), a, b, dtype, None), vulkan.limits.fragments
    fragments = tuple(type(each)(16, 16, 16, each[3]) for each in fragments)
    real = replace(vulkan.limits, hardware=H100, plane_size=32, max_shared_bytes=48 << 10, fragments=fragments)
    posed = replace(real, hardware=UNKNOWN)
    rates = heuristics.register_tilings(posed, dtype) | heuristics.fragment_tilings(posed)
    ranked = functools.partial(heuristics.choices, problem)
    best, *times = (
        heuristics.estimate(problem, method, rates[method], splits, H100)
        for method, splits in (ranked(real)[0], *library.shortlist(ranked, posed))
    )
    assert min(times) < best / 0.9 < times[0] and len(times) <= 5
