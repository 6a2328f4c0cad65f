"""Bad requests, failing models, full queues, deadlines, cancellation and closing."""

import asyncio
import concurrent.futures
import gc
import signal
import sys
import threading
import time

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from tests import rigs
from tests.nn.serving.stand_ins import FOR_EVER, PATIENCE, Watched, expected, rows

pytestmark = pytest.mark.usefixtures("cpu")
same = np.testing.assert_array_equal


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "at least one array"),
        ((1.5,), "input 0 must be an array with one row per example, not a float"),
        ((rows(0), None), "input 1 must be an array"),
        ((np.zeros(()),), "one row per example"),
        (([[1, 2], [3]],), "not rectangular"),
        ((rows(0, 0),), "at least one row"),
        ((rows(0), rows(0, 2)), "equal numbers of rows, not 1 and 2"),
        (((rows(0), rows(1)),), r"as `\*inputs`"),
        (({"x": rows(0)},), r"as `\*\*inputs`"),
        ((np.ma.masked_less(rows(0), 1),), "has a mask"),
    ],
)
def test_a_malformed_request_is_refused_at_once(inputs, message):
    with nn.Serving(expected) as serving, pytest.raises(cb.CubeError, match=message):
        serving.submit(*inputs)
    assert serving.statistics().accepted == 0


def test_a_request_that_makes_the_model_raise_fails_alone():
    requests = [rows(10 * k, 11 if k == 9 else 1) for k in range(12)]
    for k in (2, 3, 9):
        requests[k][-1, -1] = -k
    with nn.Serving(Watched(), batch_size=8, batch_timeout_ms=FOR_EVER) as serving:
        futures = [serving.submit(x) for x in requests]
    for k, (x, future) in enumerate(zip(requests, futures, strict=True)):
        if k in (2, 3, 9):
            assert str(future.exception(0)) == f"negative: -{k}"
        else:
            same(future.result(0), expected(x))
    assert (serving.statistics().answered, serving.statistics().failed) == (9, 3)


def test_a_model_that_wrote_its_input_before_raising_spoils_no_neighbour():
    def model(x):
        x *= 2
        assert x.min() >= 0
        return x + 1

    with nn.Serving(model, batch_size=2, batch_timeout_ms=FOR_EVER) as serving:
        good, bad = serving.submit(rows(1)), serving.submit(-rows(1))
    same(good.result(0), expected(rows(1)))
    assert isinstance(bad.exception(0), AssertionError)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x[:1], r"one row per input row, but gave shape \(1, 3\) for 2"),
        (lambda x: np.array(x.sum()), r"gave shape \(\)"),
        (lambda x: ["cat"] * len(x), "holds a str, which cannot be divided"),
        (lambda x: (x, 1.0), "holds a float"),
        (lambda x: None, "holds no array"),
        (lambda x: np.eye(len(x)), "different forms"),
    ],
)
def test_a_result_that_is_not_rows_is_an_error(model, message):
    with nn.Serving(model, 2, 0) as serving, pytest.raises(cb.CubeError, match=message):
        serving.run(rows(0, 3))


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize("where", ["model", "after"])
def test_no_exception_ends_a_worker_or_a_caller(error, where):
    def touchy(x):
        if x.min() < 0:
            raise error
        return x

    with nn.Serving(**{"model": lambda x: x, where: touchy}, batch_timeout_ms=0) as serving:
        with pytest.raises(nn.ServingError, match=error.__name__):
            asyncio.run(serving.run_async(-rows(1)))
        same(serving.run(rows(1)), rows(1))


def test_a_callback_that_exits_or_waits_on_its_own_serving_harms_nobody(caplog):
    with nn.Serving(model := Watched(held=True), 1) as serving:
        future = model.hold(serving)
        future.add_done_callback(lambda _: serving.run(rows(0)))
        future.add_done_callback(lambda _: sys.exit())
        model.release()
        same(serving.run(rows(1)), expected(rows(1)))
    assert "would wait for ever" in caplog.text


def test_a_full_queue_refuses_at_once_and_recovers():
    with nn.Serving(model := Watched(held=True), batch_size=2, batch_timeout_ms=0, max_queue=3) as serving:
        model.hold(serving)
        futures = [serving.submit(rows(k)) for k in range(3)]
        for count in (1, 5):
            with pytest.raises(nn.OverloadError, match="3 requests waiting"):
                serving.run(rows(0, count))
        assert futures.pop().cancel()
        futures.append(serving.submit(rows(2)))
        model.release()
    same([future.result(0)[0] for future in futures], expected(rows(0, 3)))
    assert serving.statistics().refused == 2


def test_deadlines_pass_while_the_model_is_stuck():
    with nn.Serving(model := Watched(held=True), batch_size=1) as serving:
        running = serving.submit(rows(0), timeout_ms=300)
        assert model.entered.wait(PATIENCE)
        patient = serving.submit(rows(1), timeout_ms=float("inf"))
        with pytest.raises(nn.DeadlineError, match="10 ms passed in the queue"):
            serving.run(rows(2, 3), timeout_ms=10)
        with pytest.raises(TimeoutError):
            asyncio.run(serving.run_async(rows(5), timeout_ms=0))
        assert "while the model ran" in str(running.exception(PATIENCE))
        model.release()
    same(patient.result(0), expected(rows(1)))
    same(np.concatenate(model.batches), rows(0, 2))
    assert serving.statistics().expired == 3


def test_a_deadline_shortens_the_wait_for_company():
    with nn.Serving(expected, batch_timeout_ms=FOR_EVER) as serving:
        serving.submit(rows(0))
        same(serving.run(rows(1), timeout_ms=1000), expected(rows(1)))


def test_cancelled_rows_never_reach_the_model():
    with nn.Serving(model := Watched(held=True), batch_size=4, batch_timeout_ms=0) as serving:
        running = model.hold(serving)
        kept, dropped, split, last = (serving.submit(x) for x in (rows(10), rows(50), rows(60, 9), rows(11)))
        assert running.running() and not running.cancel()
        assert dropped.cancel() and dropped.cancel() and split.cancel()
        assert concurrent.futures.wait([dropped], 0).done == {dropped}
        assert serving.statistics().queue_depth == 2
        model.release()
    same(model.batches[1:], [rows(10, 2)])
    same([kept.result(0), last.result(0)], expected(rows(10, 2))[:, None])
    assert not kept.cancel()


def test_cancelling_a_task_withdraws_its_request():
    async def main():
        async with nn.Serving(model := Watched(held=True), 1) as serving:
            model.hold(serving)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(serving.run_async(rows(1)), 0.01)
            model.release()
        assert (len(model.batches), serving.statistics().cancelled) == (1, 1)

    asyncio.run(main())


def test_an_event_loop_may_close_before_its_answer():
    with nn.Serving(model := Watched(held=True), 1) as serving:
        loop = asyncio.new_event_loop()
        task = loop.create_task(serving.run_async(rows(0)))
        task._log_destroy_pending = False
        loop.run_until_complete(asyncio.to_thread(model.entered.wait, PATIENCE))
        loop.close()
        model.release()
        same(serving.run(rows(1)), expected(rows(1)))


def test_ctrl_c_withdraws_the_request(ctrl_c):
    def interrupt():
        while not serving.statistics().accepted:
            time.sleep(0.01)
        time.sleep(0.05)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)  # there, Ctrl-C always arrives on another thread
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with nn.Serving(model := Watched(), batch_timeout_ms=FOR_EVER) as serving:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            serving.run(rows(0))
    assert not model.batches


def test_closing_answers_the_accepted_refuses_the_rest_and_leaves_no_thread():
    before = set(threading.enumerate())
    serving = nn.Serving(expected, batch_timeout_ms=FOR_EVER, devices=["cpu", "cpu"])
    future = serving.submit(rows(0), timeout_ms=FOR_EVER)
    serving.close()
    serving.close()
    same(future.result(0), expected(rows(0)))
    with pytest.raises(nn.ClosedError):
        serving.run(rows(0))
    assert set(threading.enumerate()) <= before


def test_a_hook_may_close_its_serving():
    serving = nn.Serving(expected, batch_timeout_ms=0, after=lambda y: serving.close() or y)
    same(serving.run(rows(0)), expected(rows(0)))
    with pytest.raises(nn.ClosedError):
        serving.run(rows(0))


def test_one_that_is_dropped_closes_itself():
    future = nn.Serving(expected, batch_timeout_ms=FOR_EVER).submit(rows(0))
    gc.collect()
    same(future.result(PATIENCE), expected(rows(0)))


FORK_AND_EXIT = """
import os, sys, time
from cubepy import nn

serving = nn.Serving(lambda x: time.sleep(0.1) or x, batch_timeout_ms=1e6)
if not os.fork():
    try:
        serving.run([1])
    except nn.ClosedError as error:
        serving.close()
        sys.exit(print(error))
os.wait()
serving.submit([7]).add_done_callback(lambda future: print(future.result()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_is_refused_and_exiting_answers_the_accepted():
    done = rigs.run_python("-c", FORK_AND_EXIT, timeout=2 * PATIENCE, CUBEPY_DEVICE="cpu")
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("forked process. Make a new one here.\n[7]\n")
