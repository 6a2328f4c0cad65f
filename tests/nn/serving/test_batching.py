"""Which rows share a batch, and what each caller gets back."""

import asyncio
import collections
import ctypes
import dataclasses
import sys
import time
import types

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from tests.nn.serving.stand_ins import FOR_EVER, PATIENCE, Watched, expected, rows

pytestmark = pytest.mark.usefixtures("cpu")
same = np.testing.assert_array_equal


def answers(serving, requests):
    """All are queued before any batch that is not full leaves."""
    with serving:
        futures = [serving.submit(x) for x in requests]
    return futures


def test_a_full_batch_leaves_without_waiting():
    with nn.Serving(model := Watched(), batch_size=4, batch_timeout_ms=FOR_EVER) as serving:
        requests = [rows(0), rows(1, 2), rows(3)]
        for x, future in zip(requests, [serving.submit(x) for x in requests], strict=True):
            same(future.result(PATIENCE), expected(x))
    same(model.batches, [rows(0, 4)])


def test_a_lone_request_waits_for_company_and_then_leaves():
    with nn.Serving(Watched(), batch_size=4, batch_timeout_ms=60) as serving:
        start = time.perf_counter()
        same(serving.submit(rows(0)).result(PATIENCE), expected(rows(0)))
        assert time.perf_counter() - start > 0.05


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has a coarse timer")
def test_the_timer_is_fine_for_as_long_as_a_worker_lives(monkeypatch):
    """The waits themselves prove nothing under wine, whose timer is always fine."""
    real, calls = ctypes.windll.winmm, []
    spy = types.SimpleNamespace(
        timeBeginPeriod=lambda ms: calls.append(("begin", ms, real.timeBeginPeriod(ms))),
        timeEndPeriod=lambda ms: calls.append(("end", ms, real.timeEndPeriod(ms))),
    )
    monkeypatch.setattr(ctypes.windll, "winmm", spy)
    with nn.Serving(expected) as serving:
        serving.run(rows(0))
        assert calls == [("begin", 1, 0)]
    assert calls == [("begin", 1, 0), ("end", 1, 0)]


def test_company_does_not_prolong_the_wait():
    with nn.Serving(Watched(), batch_size=100_000, batch_timeout_ms=50) as serving:
        first = serving.submit(rows(0))
        for _ in range(2000):
            serving.submit(rows(1))
            time.sleep(0.005)
            if first.done():
                break
        assert first.done()


@pytest.mark.parametrize(
    ("counts", "options", "sizes"),
    [
        ([3], {"batch_size": 8}, [4]),
        ([5, 4], {"batch_size": 8}, [8, 4]),  # one that fits a batch is never split
        ([9], {"batch_size": 12}, [12]),
        ([19], {"batch_size": 8}, [8, 8, 4]),
        ([16], {"batch_size": 8}, [8, 8]),
        ([1, 17], {"batch_size": 8}, [8, 8, 2]),
        ([7, 18], {"batch_size": 8}, [8, 8, 8, 2]),
        ([1, 1, 3], {"batch_size": 1}, [1] * 5),
        ([1, 1], {"pad_to": [5, 3]}, [3]),
        ([70], {}, [32, 32, 8]),
    ],
)
def test_joining_splitting_and_padding(counts, options, sizes):
    requests = [rows(100 * k, count) for k, count in enumerate(counts, 1)]
    futures = answers(nn.Serving(model := Watched(), batch_timeout_ms=FOR_EVER, **options), requests)
    for x, future in zip(requests, futures, strict=True):
        same(future.result(0), expected(x))
    assert model.sizes == sizes
    assert np.isin(np.concatenate(model.batches), np.concatenate(requests)).all(), "padding is made of real rows"


def test_only_equal_trailing_shapes_and_dtypes_are_joined():
    kinds = [rows(0), rows(1, width=4), rows(2).astype(np.float64), rows(3).astype(np.int32), rows(4)[0, :1]]
    futures = answers(nn.Serving(model := Watched(), batch_timeout_ms=FOR_EVER), kinds * 2)
    for x, future in zip(kinds * 2, futures, strict=True):
        same(future.result(0), expected(x), strict=True)
    assert model.sizes == [2] * 5


def test_the_next_batch_is_gathered_while_the_model_runs():
    with nn.Serving(model := Watched(held=True), batch_size=4, batch_timeout_ms=0) as serving:
        model.hold(serving)
        for k in range(4):
            serving.submit(rows(10 + k))
        model.release()
    same(model.batches[1], rows(10, 4))


@pytest.mark.parametrize("count", [2, 9])
def test_callers_share_no_memory_with_the_model_or_each_other(count):
    reused = np.empty((4, 3), np.float32)

    def model(x):
        reused[: len(x)] = expected(x)
        return reused[: len(x)]

    x, futures = np.empty((count, 3), np.float32), []
    with nn.Serving(model, batch_size=4, batch_timeout_ms=FOR_EVER) as serving:
        for k in range(4):
            x[...] = rows(100 * k, count)
            futures.append(serving.submit(x))
    for k, future in enumerate(futures):
        same(future.result(0), expected(rows(100 * k, count)))
        assert future.result(0).base is None


@pytest.mark.parametrize(
    "x", [rows(0, 4).tolist(), list(rows(0, 4)), rows(0, 3, 4).T, rows(0, 8)[::-2], rows(0, 4).astype(">f4")]
)
def test_rows_in_any_form(x):
    with nn.Serving(expected, batch_timeout_ms=0) as serving:
        same(serving.run(x), expected(np.asarray(x)))
        same(serving.run(cb.tensor(x)), expected(np.asarray(x)))


def test_a_function_may_take_text():
    with nn.Serving(np.char.upper, batch_timeout_ms=0) as serving:
        assert serving.run(["a", "bcd"]).tolist() == ["A", "BCD"]


Pair = collections.namedtuple("Pair", "total product")


@dataclasses.dataclass
class Scores:
    best: np.ndarray
    extra: None = None


@pytest.mark.parametrize("count", [1, 11])
def test_several_inputs_and_outputs(count):
    def model(a, b, *, scale):
        return {"pair": Pair(a + b, cb.tensor(a * scale[:, None])), "more": [Scores(a.max(axis=1))]}

    a, b, scale = rows(0, count), rows(50, count), np.arange(count)
    with nn.Serving(model, batch_size=4, batch_timeout_ms=0) as serving:
        for found in (serving.run(a, b, scale=scale), serving.run(scale=scale, b=b, a=a)):
            same(found["pair"].total, a + b)
            same(found["pair"].product, a * scale[:, None])
            same(found["more"][0].best, a[:, -1])
            assert found["more"][0].extra is None


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_hooks_see_whole_requests(pack):
    def before(text, repeat=1):
        return pack(np.array([[len(word)] for word in text.split() * repeat]))

    with nn.Serving(expected, 2, 0, before=before, after=lambda y: y[:, 0].tolist()) as serving:
        assert serving.run("a bc def") == [3, 5, 7]
        assert serving.submit("four", repeat=2).result(PATIENCE) == [9, 9]
        assert asyncio.run(serving.run_async("xy")) == [5]


def test_warming_up_runs_every_size_and_counts_for_nothing():
    with nn.Serving(model := Watched(), batch_size=6, devices=["cpu", "cpu"]) as serving:
        serving.warm_up(rows(0, 2))
        assert sorted(model.sizes) == [1, 1, 2, 2, 4, 4, 6, 6]
        assert (serving.statistics().accepted, serving.statistics().batch_sizes) == (0, {})
        with pytest.raises(ValueError, match="negative"):
            serving.warm_up(-rows(1))
    with pytest.raises(nn.ClosedError):
        serving.warm_up(rows(0))


def test_statistics():
    with nn.Serving(model := Watched(held=True), batch_size=4, batch_timeout_ms=FOR_EVER) as serving:
        assert serving.statistics().latency_ms == {}
        model.hold(serving)
        for count in (2, 2, 3):
            serving.submit(rows(0, count))
        assert serving.statistics().queue_depth == 3
        time.sleep(0.02)
        model.release()
    found = serving.statistics()
    assert (found.accepted, found.answered, found.queue_depth, found.batch_sizes) == (4, 4, 0, {3: 1, 4: 2})
    assert 20 <= found.latency_ms[50] <= found.latency_ms[99] <= found.latency_ms[100] < 1e3 * PATIENCE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer from 1 up"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"batch_timeout_ms": -1}, "from 0 up"),
        ({"batch_timeout_ms": float("nan")}, "from 0 up"),
        ({"batch_timeout_ms": float("inf")}, "finite"),
        ({"max_queue": None}, "max_queue must be an integer"),
        ({"pad_to": []}, "pad_to takes a list"),
        ({"pad_to": 8}, "pad_to takes a list"),
        ({"pad_to": [4], "batch_size": 8}, "the largest of pad_to must be batch_size"),
        ({"devices": "cpu"}, "devices takes a list"),
        ({"devices": []}, "devices takes a list"),
        ({"devices": ["gpu"]}, "there is no device 'gpu'"),
        ({"after": 1}, "`after` takes a function"),
        ({"model": "model.cube"}, "not a str"),
        ({"model": nn.ReLU}, "not the class ReLU"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cb.CubeError, match=message):
        nn.Serving(**{"model": expected, **options})


@pytest.mark.parametrize("dtype", ["?", "f2", ">f4", "i8", "c8"])
@pytest.mark.parametrize("width", [10, 600, 70_000])
def test_rows_of_any_size_and_layout_arrive_unchanged(rng, dtype, width):
    x = rng.integers(0, 3, (4, 2, width)).astype(dtype)
    requests = [x[:1], np.asfortranarray(x[1:3]), x[3:, ::-1, ::-1], np.broadcast_to(x[0, 0], (1, 2, width))]
    with nn.Serving(lambda batch: batch, 5, FOR_EVER) as serving:
        for request, future in [(request, serving.submit(request)) for request in requests]:
            np.testing.assert_array_equal(future.result(PATIENCE), request, strict=True)
