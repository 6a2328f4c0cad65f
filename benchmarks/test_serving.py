"""MiniLM in f16 behind `nn.Serving`, with 64 callers of one row each, beside calling it directly."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from cubepy import nn

CALLERS, TIMEOUT_MS = 64, 5.0
ROUNDS, REQUESTS = 7, 50  # by each caller in a round
LONE_REQUESTS = 200


class Subject:
    def __init__(self, tokens=128):
        self.network = models.build("minilm", np.float16)
        self.inputs = models.inputs("minilm", CALLERS, tokens=tokens)
        self.requests = [[x[k : k + 1] for x in self.inputs] for k in range(CALLERS)]
        self._replayed = cb.jit(self.network)
        self.wanted = self.directly(CALLERS).astype(np.float32)

    def directly(self, rows):
        with cb.no_grad():
            return self._replayed(*(x[:rows] for x in self.inputs)).numpy()

    def check(self, answers):
        """Each is nearest to its own row's embedding, and equal to it within f16's rounding."""
        found = np.concatenate(answers).astype(np.float32)
        assert (np.linalg.norm(found[:, None] - self.wanted, axis=2).argmin(axis=1) == np.arange(CALLERS)).all()
        np.testing.assert_allclose(found, self.wanted, atol=2e-3)


def from_threads(serving, requests, count, pool):
    def caller(request):
        for _ in range(count):
            answer = serving.run(*request)
        return answer

    return list(pool.map(caller, requests))


def from_asyncio(serving, requests, count, pool):
    async def caller(request):
        for _ in range(count):
            answer = await serving.run_async(*request)
        return answer

    async def callers():
        answers.extend(await asyncio.gather(*map(caller, requests)))

    answers = []  # not the task's result, which `asyncio.run` would spend milliseconds formatting
    asyncio.run(callers())
    return answers


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def rates(subject, callers, batch_size):
    """Rows per second: the median of rounds in which the contenders alternate.

    One at a time is the faster of a `Serving` with batches of one, and a plain loop.
    """

    def directly(rows, count):
        for _ in range(CALLERS * count // rows):
            subject.directly(rows)

    def served(serving, count):
        answers.append(callers(serving, subject.requests, count, pool))

    answers = []
    with (
        ThreadPoolExecutor(CALLERS) as pool,
        nn.Serving(subject.network, batch_size, TIMEOUT_MS) as batched,
        nn.Serving(subject.network, 1) as single,
    ):
        batched.warm_up(*subject.requests[0])
        rounds = [
            {
                "served": REQUESTS / seconds(served, batched, REQUESTS),
                "full batches": REQUESTS / seconds(directly, batch_size, REQUESTS),
                "one at a time": 3 / min(seconds(served, single, 3), seconds(directly, 1, 3)),
            }
            for _ in range(ROUNDS + 1)
        ]
    for answer in answers:
        subject.check(answer)
    return {name: CALLERS * statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def rate_with_no_model(subject, callers):
    """What Python and the system allow, chiefly by how fast they wake a thread."""
    with (
        ThreadPoolExecutor(CALLERS) as pool,
        nn.Serving(lambda ids, padding: subject.wanted[: len(ids)], 32, TIMEOUT_MS) as serving,
    ):
        times = [seconds(callers, serving, subject.requests, REQUESTS, pool) for _ in range(ROUNDS)]
    return CALLERS * REQUESTS / statistics.median(times)


def lone_latencies(subject):
    """Milliseconds of a lone request, and of the model alone after as long a pause."""
    served, direct = [], []
    with nn.Serving(subject.network, 32, TIMEOUT_MS) as serving:
        for _ in range(LONE_REQUESTS + 1):
            served.append(1e3 * seconds(serving.run, *subject.requests[0]))
            time.sleep(TIMEOUT_MS / 1e3)
            direct.append(1e3 * seconds(subject.directly, 1))
    return served[1:], direct[1:]


def verdict(is_met):
    return "met" if is_met else "MISSED"


@pytest.mark.parametrize("batch_size", [32, 64])
@pytest.mark.parametrize("callers", [from_threads, from_asyncio])
def test_throughput(gpu, capsys, callers, batch_size):
    found = rates(subject := Subject(), callers, batch_size)
    line = f"\n{gpu.kind} {callers.__name__}, batches of {batch_size}: {found['served']:,.0f} rows/s"
    for peer, target in (("full batches", 0.8), ("one at a time", 4)):
        ratio = found["served"] / found[peer]
        line += f"; {peer} {found[peer]:,.0f}, ratio {ratio:.2f}, target {target}: {verdict(ratio >= target)}"
    with capsys.disabled():
        print(f"{line}; with no model {rate_with_no_model(subject, callers):,.0f}")


def test_a_lone_request(gpu, capsys):
    served, direct = lone_latencies(Subject())
    (median, slow), model = np.percentile(served, [50, 99]), statistics.median(direct)
    with capsys.disabled():
        print(
            f"\n{gpu.kind} lone request: median {median:.2f} ms, 99th percentile {slow:.2f}; timeout {TIMEOUT_MS}, "
            f"model {model:.2f}, target their sum plus 1: {verdict(median <= TIMEOUT_MS + model + 1)}"
        )
