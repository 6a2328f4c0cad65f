"""`cb.profile`: every dispatch appears once, with its own time, bytes and line."""

import json
import sys
import threading
import time

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, i32
from cubepy.runtime.profiling import metadata, timeline


@cb.kernel
def churn(x: Array[f32], rounds: i32) -> None:
    value = x[cb.index()]
    for _ in range(rounds):
        value = value * 0.5 + 1.0
    x[cb.index()] = value


def line_above():
    return f"{__file__}:{sys._getframe(1).f_lineno - 1}"


def test_launches_are_listed_in_order_with_their_bytes_and_lines(device):
    x = cb.tensor(np.zeros(1000, np.float32))
    churn.forall(1000)(x, 1)
    with cb.profile() as profile:
        for _ in range(3):
            churn.forall(1000)(x, 1)
            looped = line_above()
        churn.forall(1000)(x, 1)
        single = line_above()
    churn.forall(1000)(x, 1)
    assert [(each.kernel, each.bytes, each.line) for each in profile.dispatches] == [
        ("churn", 4000, line) for line in (looped, looped, looped, single)
    ]
    assert {(total.line, total.calls, total.bytes) for total in profile.kernels} == {
        (looped, 3, 12000),
        (single, 1, 4000),
    }
    starts = [each.start for each in profile.dispatches]
    assert starts[0] == 0 and starts == sorted(starts)
    np.testing.assert_array_equal(x.numpy(), 2 - 2 / 2**6)


def test_time_goes_to_the_kernel_that_works_and_fits_within_the_block(device):
    x = cb.tensor(np.zeros(8192, np.float32))
    churn.forall(8192)(x, 1)
    start = time.perf_counter()
    with cb.profile() as profile:
        for rounds in (1, 1000) * 3:
            churn.forall(8192 if rounds > 1 else 1)(x, rounds)
    elapsed = time.perf_counter() - start
    times = [each.time for each in profile.dispatches]
    assert min(times[::2]) < min(times[1::2]) and 0 < profile.time < elapsed


def test_a_lazy_op_shows_the_line_that_wrote_it_and_earlier_work_is_left_out(library_device):
    a = cb.tensor(np.ones((8, 8), np.float32))
    earlier = cb.exp(a)
    with cb.profile() as profile:
        product = a @ earlier
        written = line_above()
        result = cb.tanh(product)
    assert {each.line for each in profile.dispatches if "matmul" in each.ops} == {written}
    assert not any("exp" in each.ops for each in profile.dispatches)
    np.testing.assert_allclose(result.numpy(), 1, rtol=1e-5)


def test_a_replay_shows_the_lines_and_notes_of_a_function_traced_earlier(library_device):
    lines = {}

    @cb.jit
    def step(a):
        total = a.sum(axis=0)
        lines["sum"] = line_above()
        metadata.described(churn.forall(8), flops=16, detail="one round")(total, 1)
        lines["churn"] = line_above()
        return total

    a = cb.tensor(np.ones((8, 8), np.float32))
    for _ in range(3):
        step(a)
    with cb.profile() as profile:
        results = [step(a), step(a)]
    (launched,) = (total for total in profile.kernels if total.kernel == "churn")
    assert launched[1:] == (2, launched.time, 32, 64, "one round", "", lines["churn"])
    assert [each.line for each in profile.dispatches if "sum" in each.ops] == [lines["sum"]] * 2
    np.testing.assert_array_equal([result.numpy() for result in results], 5)


def test_more_dispatches_than_a_driver_times_at_once(device, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_TIMED", 4)
    x = cb.zeros(4)
    cb.realize(x)
    with cb.profile() as profile:
        for _ in range(11):
            churn.forall(4)(x, 1)
    assert [total.calls for total in profile.kernels] == [11]


def test_profiles_nest_and_see_other_threads(vulkan):
    x = cb.tensor(np.zeros(4, np.float32))
    with cb.profile() as outer:
        churn.forall(4)(x, 1)
        with cb.profile() as inner:
            thread = threading.Thread(target=churn.forall(4), args=(x, 1))
            thread.start()
            thread.join()
        churn.forall(4)(x, 1)
    assert (len(outer.dispatches), len(inner.dispatches)) == (3, 1)


def test_an_exception_ends_the_profile_and_keeps_what_ran(vulkan):
    x = cb.tensor(np.zeros(4, np.float32))
    with pytest.raises(KeyError), cb.profile() as profile:
        churn.forall(4)(x, 1)
        with pytest.raises(cb.CubeError, match="once its `with` block has ended"):
            profile.table()
        raise KeyError
    assert len(profile.dispatches) == 1 and vulkan._queue.timeline is None and not metadata.are_wanted()
    with pytest.raises(cb.CubeError, match="one `with` block"), profile:
        pass


def test_the_table_can_be_printed_in_any_code_page(cpu):
    with cb.profile() as profile:
        churn.forall(4)(cb.zeros(4), 1)
    assert profile.dispatches and str(profile).isascii()


def test_the_table_and_the_trace_hold_the_same_figures(cpu, tmp_path):
    x = cb.tensor(np.zeros(1000, np.float32))
    with cb.profile() as profile:
        for _ in range(2):
            metadata.described(churn.forall(1000), flops=10**6, detail='a "quoted" é')(x, 1)
    (total,) = profile.kernels
    calls, microseconds, _, share, bandwidth, rate, line, label = str(profile).splitlines()[2].split(maxsplit=7)
    assert (calls, share, label) == ("2", "100.0%", 'churn [a "quoted" é]') and line.startswith("test_profiler.py:")
    shown = [float(cell.replace(",", "")) for cell in (microseconds, bandwidth, rate)]
    assert shown == pytest.approx([total.time * 1e6, 8000 / total.time / 1e9, 2e6 / total.time / 1e12], rel=0.01)
    assert profile.table(in_order=True, limit=1).splitlines()[3] == "... and 1 more"

    profile.save(tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert [(e["name"], e["ts"], e["dur"], e["args"]["detail"]) for e in events] == [
        ("churn", each.start * 1e6, each.time * 1e6, 'a "quoted" é') for each in profile.dispatches
    ]
