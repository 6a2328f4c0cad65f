"""MiniLM in f16 for 64 asyncio callers, each with one sentence of 5 to 128 tokens at a time: in process, and over HTTP.

The ways without `padding=` use nothing of it, so this file also times them in a tree from before it.
"""

import asyncio
import contextlib
import inspect
import itertools
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from cubepy import nn

CALLERS, BATCH_SIZE, TIMEOUT_MS = 64, 32, 2.0
PADDING = {"tokens": 0, "is_padding": True}
CAN_PAD = "padding" in inspect.signature(nn.Serving).parameters
UNPADDED, BY_CALLERS, BY_SERVER = "not padded", "padded by the callers", "padded by the server"


class Load:
    """Sentences of each length, and their embeddings from plain calls on all of them together."""

    def __init__(self, small):
        self.callers, self.longest, self.seconds = (4, 8, 1) if small else (CALLERS, 128, 5)
        self.batch_size = self.callers * BATCH_SIZE // CALLERS
        self.network = models.build("minilm", np.float16)
        self.lengths = range(5, self.longest + 1)
        self.tokens = models.inputs("minilm", len(self.lengths), tokens=self.longest)[0]
        self.is_padding = np.arange(self.longest) >= np.array(self.lengths)[:, None]
        with cb.no_grad():
            self.wanted = self.network(cb.tensor(self.tokens), cb.tensor(self.is_padding)).numpy().astype(np.float32)

    def requests(self, way):
        stops = [self.longest] * len(self.lengths) if way == BY_CALLERS else self.lengths
        return [(self.tokens[k : k + 1, :n].copy(), self.is_padding[k : k + 1, :n].copy()) for k, n in enumerate(stops)]

    def dynamic_shapes(self):
        axes = {0: cb.Dim("batch", max=self.batch_size), 1: cb.Dim("length", max=self.longest)}
        return dict.fromkeys(PADDING, axes)

    def measure(self, connect):
        """`connect` gives a caller its way to ask for a sentence by its number. Each length is asked for once first."""
        answers, latencies = {}, []

        async def caller(number, numbers, stop):
            async with connect() as ask:
                for k in numbers(number):
                    if (start := time.perf_counter()) > stop:
                        break
                    answers[k] = await ask(k)
                    latencies.append(time.perf_counter() - start)

        async def callers(numbers, seconds):
            start = time.perf_counter()
            await asyncio.gather(*(caller(number, numbers, start + seconds) for number in range(self.callers)))
            return len(latencies) / (time.perf_counter() - start)

        count = len(self.lengths)
        drawn = list(map(itertools.cycle, np.random.default_rng(2).integers(0, count, (self.callers, 4096)).tolist()))
        asyncio.run(callers(lambda number: range(number, count, self.callers), np.inf))
        for seconds in (self.seconds / 2, self.seconds):  # the first warms up
            latencies.clear()
            rate = asyncio.run(callers(drawn.__getitem__, seconds))
        return rate, 1e3 * np.percentile(latencies, [50, 99]), [answers[k] for k in range(count)]

    def check(self, answers):
        """Each is nearest to its own sentence's embedding, and equal to it within f16's rounding."""
        found = np.concatenate(answers).astype(np.float32)
        assert (np.linalg.norm(found[:, None] - self.wanted, axis=2).argmin(axis=1) == np.arange(len(found))).all()
        np.testing.assert_allclose(found, self.wanted, atol=2e-3)


def described(rate, latencies):
    return f"{rate:,.0f} rows/s; median {latencies[0]:.1f} ms, 99th percentile {latencies[1]:.1f} ms"


def in_process(load, way):
    requests = load.requests(way)
    options = {"dynamic_shapes": load.dynamic_shapes(), "padding": PADDING} if way == BY_SERVER else {}
    with nn.Serving(load.network, load.batch_size, TIMEOUT_MS, **options) as serving:
        start = time.perf_counter()
        serving.warm_up(*requests[0])
        warm_up = time.perf_counter() - start
        rate, latencies, answers = load.measure(
            lambda: contextlib.nullcontext(lambda k: serving.run_async(*requests[k]))
        )
    load.check(answers)
    sizes = serving.statistics().batch_sizes
    mean = np.average(list(sizes), weights=list(sizes.values()))
    return rate, f"{described(rate, latencies)}; {mean:.1f} rows a batch; warm-up {warm_up:.1f} s"


@pytest.mark.filterwarnings("error:padding changes", "error:the model runs without replay")
@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_in_process(gpu, small, capsys):
    load, rates = Load(small), {}
    for way in [BY_SERVER] * CAN_PAD + [BY_CALLERS, UNPADDED]:
        rates[way], line = in_process(load, way)
        with capsys.disabled():
            print(f"\n{gpu.kind}, {way}: {line}")
    if CAN_PAD:
        ratio = rates[BY_SERVER] / rates[UNPADDED]
        with capsys.disabled():
            print(f"ratio to {UNPADDED} {ratio:.1f}, target 4: {'met' if ratio >= 4 else 'MISSED'}")


def encoded(request, is_binary):
    """A whole HTTP request, by the Open Inference Protocol."""
    inputs = []
    for name, datatype, array in zip(PADDING, ("INT32", "BOOL"), request, strict=True):
        data = {"parameters": {"binary_data_size": array.nbytes}} if is_binary else {"data": array.ravel().tolist()}
        inputs.append({"name": name, "datatype": datatype, "shape": array.shape, **data})
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": is_binary}}).encode()
    body = text + b"".join(array.tobytes() for array in request if is_binary)
    headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\nInference-Header-Content-Length: {len(text)}"
    return f"POST /v2/models/minilm/infer HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


def decoded(head, body):
    if (split := re.search(rb"(?i)inference-header-content-length: (\d+)", head)) is None:
        return np.array([json.loads(body)["outputs"][0]["data"]])
    datatype = json.loads(body[: int(split[1])])["outputs"][0]["datatype"]
    return np.frombuffer(body, {"FP16": "<f2", "FP32": "<f4"}[datatype], offset=int(split[1]))[None]


@contextlib.asynccontextmanager
async def connection(port, requests):
    """Answers are decoded later, so that the client is not what is timed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def ask(k):
        writer.write(requests[k])
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"(?i)\ncontent-length: (\d+)", head)[1]))
        assert head.startswith(b"HTTP/1.1 200"), body
        return head, body

    with contextlib.closing(writer):
        yield ask


@contextlib.contextmanager
def server(*arguments):
    """Gives the port of a `cubepy serve`."""
    command = [sys.executable, "-m", "cubepy", "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(cb.__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        try:
            found = re.match(r"serving http://127\.0\.0\.1:(\d+)/", process.stdout.readline())
            assert found, "the server did not start"
            yield int(found[1])
        finally:
            process.terminate()


@pytest.mark.parametrize("way", [BY_SERVER] * CAN_PAD + [BY_CALLERS])
@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_over_http(gpu, small, capsys, tmp_path, way):
    for name in ("uvicorn", "httptools", "starlette", "prometheus_client"):
        pytest.importorskip(name)
    load, path = Load(small), tmp_path / "minilm.cube"
    example = load.tokens[: load.batch_size], load.is_padding[: load.batch_size]
    shapes = {"dynamic_shapes": load.dynamic_shapes()} if way == BY_SERVER else {"batch_sizes": [1]}
    cb.deploy.export(load.network, example, path, weights="f16", profile="mobile", **shapes)
    padding = [f"--pad={name}={value}" for name, value in PADDING.items() if way == BY_SERVER]
    with server(path, f"--device={gpu.kind}", f"--batch-timeout-ms={TIMEOUT_MS}", *padding) as port:
        for is_binary in (True, False):
            requests = [encoded(request, is_binary) for request in load.requests(way)]
            rate, latencies, answers = load.measure(lambda requests=requests: connection(port, requests))
            load.check([decoded(*answer) for answer in answers])
            with capsys.disabled():
                print(
                    f"\n{gpu.kind} over HTTP, {way}, {'bytes' if is_binary else 'JSON'}: {described(rate, latencies)}"
                )
