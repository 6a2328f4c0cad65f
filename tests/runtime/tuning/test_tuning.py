"""Tuning picks the quickest right candidate, changes nothing else, and remembers."""

import json
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, i32
from cubepy.runtime.arrays import Dense
from cubepy.runtime.tuning import bucket, choose, results
from cubepy.tensors.schedule.tasks import Recorder
from tests import rigs
from tests.kernels.forcing import forget_schedules

SLOW = 400


@pytest.fixture(autouse=True)
def nothing_tuned(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "_path_for", lambda device: tmp_path / "device.tuning")
    monkeypatch.setattr(results.cache, "entries", lambda suffix: sorted(tmp_path.glob("*" + suffix)))
    forget_in_memory(monkeypatch)
    yield
    forget_schedules()  # which hold the winners


def forget_in_memory(monkeypatch):
    monkeypatch.setattr(results, "_known", {})
    monkeypatch.setattr(results, "_shipped", {})


@cb.kernel
def add_slowly(x: Array[f32], out: Array[f32], rounds: i32, amount: f32) -> None:
    value = x[cb.index()]
    for _ in range(rounds):
        value = value * 0.5 + x[cb.index()] * 0.5
    out[cb.index()] = value + amount


def tuned_increment(candidates=({"rounds": SLOW}, {"rounds": 0}), calls=None, **options):
    @cb.autotune(candidates, **options)
    def increment(x, *, rounds=0, amount=1.0, extra=0):
        if calls is not None:
            calls.append(rounds)
        add_slowly.forall(len(x) + extra)(x, x, rounds, amount)

    return increment


def test_the_quickest_wins_and_the_argument_is_written_once(device):
    increment, x = tuned_increment(), cb.tensor(np.arange(8192.0))
    increment(x)
    assert increment.settings == {"rounds": 0}
    np.testing.assert_array_equal(x.numpy(), np.arange(8192) + 1)


def test_wrong_and_faulting_candidates_lose_however_quick(library_device):
    increment = tuned_increment([{"rounds": 50}, {"amount": 1.01}, {"extra": 1}])
    x = np.ones(64, np.float32)
    with pytest.warns(UserWarning, match=r"'amount': 1.01}: its output differs at index \[0\], with 2.0\d+ for 2.0"):
        increment(x)
    assert increment.settings == {"rounds": 50} and x.tolist() == [2] * 64
    assert "out of range" in increment.trials[2].problem


def test_a_reference_overrules_the_first_candidate(vulkan):
    def plainly(x):
        x += 1

    increment = tuned_increment({"amount": [2.0, 1.0]}, reference=plainly)
    with pytest.warns(UserWarning, match="disagree with the reference"):
        increment(cb.ones(8))
    assert increment.settings == {"amount": 1.0}
    with pytest.raises(cb.CubeError, match=r"no candidate .* agrees"):
        tuned_increment({"amount": [2.0, 3.0]}, reference=plainly)(cb.ones(8))
    with pytest.raises(cb.BoundsError):
        tuned_increment({"extra": [1, 2]})(cb.ones(8))


def test_trials_leave_other_tensors_random_numbers_profiles_and_earlier_faults_alone(vulkan):
    total = cb.zeros(4)

    @cb.autotune({"rounds": [0, 1]})
    def accumulate(*, rounds):
        add_slowly.forall(4)(total + cb.uniform((4,)), total, rounds, 0.0)

    cb.seed(1)
    expected = cb.uniform((4,)).numpy()
    cb.seed(1)
    with cb.profile() as profile:
        add_slowly.forall(2)(cb.ones(1), cb.ones(2), 0, 0.0)
        accumulate()
        assert [each.problem for each in accumulate.trials] == [None, None]
        with pytest.raises(cb.BoundsError):
            vulkan.sync()
    assert sum(each.kernel == "add_slowly" for each in profile.dispatches) == 2
    np.testing.assert_array_equal(total.numpy(), expected)


def test_sizes_of_one_bucket_tune_once_and_threads_tune_once(vulkan):
    calls = []
    increment = tuned_increment(calls=calls)
    arrays = [cb.zeros(1024 + 16 * k) for k in range(1, 9)]
    threads = [threading.Thread(target=increment, args=(x,)) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((x.numpy() == 1).all() for x in arrays)
    assert [len(winners) for winners in results.everything().values()] == [1]
    calls.clear()
    increment(cb.zeros(2048))
    assert len(calls) == 1
    increment(cb.zeros(2047))
    assert len(calls) > 2
    assert [bucket(n) for n in (0, 1, 12, 17, 32, 33, -3)] == ["0/16", "1/1", "16/4", "32/1", "32/16", "64/1", "-4/1"]


def test_it_tunes_in_the_middle_of_a_capture(library_device):
    increment = tuned_increment()

    @cb.jit
    def step(x):
        y = x * 2
        increment(y)
        return y * 3

    for k in range(3):
        np.testing.assert_array_equal(step(np.full(8192, k, np.float32)).numpy(), 6 * k + 3)
    assert increment.settings == {"rounds": 0}


def test_a_budget_stops_it_and_a_later_block_carries_on(vulkan, capfd):
    increment, x = tuned_increment(budget_s=1e-9), cb.zeros(8192)
    with cb.tuning(0):
        increment(x)
    assert increment.trials == () and not results.everything()
    increment(x)
    assert increment.settings == {"rounds": SLOW} and increment.trials[1].problem == "time ran out"
    assert "1 of 2 tried" in capfd.readouterr().err
    with cb.tuning(progress=False):
        increment(x)
    assert increment.settings == {"rounds": 0} and not capfd.readouterr().err


class Job(NamedTuple):
    source: Dense
    size: int


def launch_job(candidate, job):
    rounds, missed = candidate
    out = Dense.empty(job.source.stream, f32, (job.size,))
    add_slowly.forall(job.size - missed)(job.source, out, rounds, 1.0)
    return out


def test_a_library_op_tunes_only_when_asked_and_rejects_one_that_leaves_a_gap(gpu):
    recorder = Recorder(gpu._queue, [0])
    job = Job(Dense(recorder, 0, f32, (8192,)), 8192)

    def chosen(candidates):
        return choose(gpu._queue, "job", bucket(job.size), 0, lambda limits: candidates, launch_job, job)

    with cb.tuning():
        assert choose(gpu._queue, "gap", (), 0, lambda limits: [(SLOW, 0), (0, 1)], launch_job, job) == (SLOW, 0)
    assert chosen([(SLOW, 0), (0, 0)]) == (SLOW, 0)
    with cb.tuning():
        assert chosen([(SLOW, 0), (0, 0)]) == (0, 0)
    assert chosen([(SLOW, 0), (0, 0)]) == (0, 0) and chosen([(1, 0), (2, 0)]) == (1, 0)
    assert recorder.plan.dispatches == []


@pytest.mark.parametrize("unread", [1, 2], ids=["one", "both"])
def test_a_clock_that_reads_zero_decides_nothing(vulkan, monkeypatch, unread):
    calls, stop = [], vulkan._queue.stop_timing
    increment = tuned_increment(calls=calls)

    def stop_timing():
        return [each._replace(time=0.0) if unread == 2 or calls[-1] == 0 else each for each in stop()]

    monkeypatch.setattr(vulkan._queue, "stop_timing", stop_timing)
    increment(cb.zeros(8192))
    assert increment.settings == {"rounds": SLOW} and not results.everything()
    assert increment.trials[1][1:] == (None, "the device's clock read zero")


def test_plans_are_made_again_when_tuning_starts(vulkan):
    increment = tuned_increment()
    step, x = cb.jit(lambda x: increment(x)), cb.zeros(8192)
    with cb.tuning(0):
        step(x)
    step(x)
    assert increment.settings == {"rounds": SLOW}
    with cb.tuning():
        step(x)
    plan = step.plan
    step(x)
    assert increment.settings == {"rounds": 0} and step.plan is plan and (x.numpy() == 4).all()


def test_a_shipped_file_serves_its_own_driver_only(vulkan, monkeypatch, tmp_path):
    tuned_increment()(cb.zeros(8192))
    cb.save_tuning(tmp_path / "shipped.json")
    (tmp_path / "device.tuning").write_bytes(b'{"format": "cubepy tuning", "version": 1, "devices": [')
    forget_in_memory(monkeypatch)
    text = (tmp_path / "shipped.json").read_text()
    (tmp_path / "shipped.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    cb.load_tuning(tmp_path / "shipped.json")
    calls = []
    tuned_increment(calls=calls)(cb.zeros(8192))
    assert calls == [0]
    monkeypatch.setattr(vulkan._queue, "identity", "a newer driver")
    tuned_increment(calls=calls)(cb.zeros(8192))
    assert SLOW in calls


def kernels_of_a_gemv_and_a_matmul(rng):
    """Two of the problems in the old file. Their results are checked."""
    details = []
    for rows, depth, columns in ((1, 1100, 52), (8, 24, 8)):
        a, b = rng.standard_normal((rows, depth)), rng.standard_normal((depth, columns))
        with cb.profile() as profile:
            np.testing.assert_allclose((cb.tensor(a) @ cb.tensor(b)).numpy(), a @ b, atol=1e-4)
        details += [(each.kernel, each.detail) for each in profile.dispatches]
    return details


@pytest.mark.parametrize("has_current_problems", [False, True])
def test_a_file_with_the_names_of_an_earlier_release_changes_nothing(vulkan, rng, tmp_path, has_current_problems):
    defaults, path = kernels_of_a_gemv_and_a_matmul(rng), Path(__file__).with_name("old_names.json")
    cb.load_tuning(path)
    (winners,) = results.everything().values()
    assert len(winners) == 3
    if has_current_problems:  # so that look-ups find winners, and those name no candidate
        stale = next(winner for winner in winners.values() if winner.candidate == "direct")
        winners = {problem.replace("product", "matmul").replace("Factor", "Matrices"): stale for problem in winners}
    (tmp_path / "here.json").write_bytes(results.encode({results._device_of(vulkan._queue): winners}))
    cb.load_tuning(tmp_path / "here.json")
    assert kernels_of_a_gemv_and_a_matmul(rng) == defaults


def test_a_file_with_current_names_chooses_the_kernel(vulkan, rng, tmp_path):
    text = Path(__file__).with_name("old_names.json").read_text()
    (winners,) = json.loads(text.replace("product", "matmul").replace("Factor", "Matrices"))["devices"].values()
    renamed = json.loads(text) | {"devices": {results._device_of(vulkan._queue): winners}}
    (tmp_path / "here.json").write_text(json.dumps(renamed))
    assert "64x64x16" not in str(kernels_of_a_gemv_and_a_matmul(rng))
    cb.load_tuning(tmp_path / "here.json")
    assert "registers 64x64x16 by 64" in str(kernels_of_a_gemv_and_a_matmul(rng))


PROGRAM = """
import cubepy as cb

@cb.kernel
def fill(x: cb.Array[cb.f32]) -> None:
    x[cb.ABSOLUTE_POS] = 1.0

@cb.autotune({"units": [32, 64]})
def ones(x, *, units):
    fill[len(x) // units, units](x)

ones(cb.zeros(64))
print(len(ones.trials))
"""


def test_the_next_process_remembers_until_the_kernel_is_edited(tmp_path):
    def trials(name, program):
        (tmp_path / name).write_text(program)
        return rigs.run_python(tmp_path / name, CUBEPY_DEVICE="cpu", CUBEPY_CACHE_DIR=tmp_path / "cache").stdout

    edited = PROGRAM.replace("= 1.0", "= 2.0")
    assert [trials("a.py", PROGRAM), trials("moved.py", "\n" + PROGRAM), trials("a.py", edited)] == [
        "2\n",
        "0\n",
        "2\n",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "which is JSON"),
        ("[" * 100_000, "which is JSON"),
        ("[]", "not a tuning file"),
        (json.dumps({"format": "cubepy tuning", "version": 2}), "version 2, and this cubepy reads 1"),
        (json.dumps({"format": "cubepy tuning", "version": 1, "devices": {"d": {"p": 3}}}), "damaged"),
    ],
    ids=["empty", "deep", "other", "newer", "damaged"],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(cb.CubeError, match=message):
        cb.load_tuning(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cb.autotune(print), "takes the values of each setting"),
        (lambda: cb.autotune({"units": []}), "takes the values of each setting"),
        (lambda: cb.autotune({"units": 64}), "must be a list"),
        (lambda: cb.autotune({"a": range(10**4), "b": range(10**4)}), "at most 4,096"),
        (lambda: cb.autotune({"a": range(10**12)}), "at most 4,096"),
        (lambda: cb.autotune({"units": [1]})(lambda x: x), "cannot take the settings"),
        (lambda: cb.autotune({"units": [1]})(add_slowly), "a Python function that launches"),
        (lambda: cb.autotune({"units": [1]}, budget_s=float("nan")), "budget_s"),
        (lambda: cb.autotune({"units": [1]}, key=["n"]), "key is a function"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(cb.CubeError, match=message):
        mistake()
