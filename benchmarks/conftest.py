"""Benchmarks beside their peers. `pytest benchmarks` checks every result, and ends with the ratios."""

import dataclasses
import functools
import statistics

import pytest

import cubepy as cb
from benchmarks import results, timing
from benchmarks.results import OURS, Row, Target

ROUNDS = 15
PEERS = ("torch", "ncnn", "ort", "llama")

_rows = []


def pytest_addoption(parser):
    parser.addoption("--peers", default=",".join(PEERS), help="those to run if installed: %(default)s, or none")
    parser.addoption("--small", action="store_true", help="try the headline cases at tiny sizes, on any driver")


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: the main table of docs/reference/benchmarks.md")
    if unknown := sorted(set(config.getoption("peers").split(",")) - {*PEERS, "none"}):
        raise pytest.UsageError(f"--peers: there is no {unknown[0]!r}. Choose from {', '.join(PEERS)}, or none.")


@pytest.fixture(scope="session")
def peers(pytestconfig):
    return pytestconfig.getoption("peers").split(",")


@pytest.fixture(scope="session")
def small(pytestconfig):
    return pytestconfig.getoption("small")


@pytest.fixture(params=["vulkan", "wgpu"])
def gpu(request, small):
    """Each kind of device that reaches a real GPU, made current."""
    found = cb.devices()
    hardware = found if small else found[: found.index(cb.device("cpu"))]
    device = next((device for device in hardware if device.kind == request.param), None)
    if device is None:
        pytest.skip(f"there is no hardware GPU on {request.param}")
    with device:
        yield device


@pytest.fixture(scope="session")
def any_torch(peers):
    """PyTorch without TF32, or None."""
    if "torch" not in peers:
        return None
    try:
        import torch
    except ImportError:
        return None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return torch


@pytest.fixture(scope="session")
def torch(any_torch):
    """The same, if it has CUDA."""
    return any_torch if any_torch is not None and any_torch.cuda.is_available() else None


@pytest.fixture
def report(benchmark):
    """Add a row to the table, and to the file of `--benchmark-json`."""

    def add(row):
        if not benchmark.disabled:
            _rows.append(dataclasses.replace(row, kind=cb.device().kind, device=cb.device().name))
            benchmark.extra_info.setdefault("rows", []).append(_rows[-1].as_json())

    return add


@pytest.fixture
def timed(benchmark, small):
    """The median seconds of a call that waits for its own result."""

    def measure(call):
        benchmark.pedantic(call, rounds=1 if small else timing.warm_up(call))
        return float("nan") if benchmark.disabled else benchmark.stats["median"]

    return measure


def _round(operation, wait, repeats):
    for _ in range(repeats):
        operation()
    wait()


@pytest.fixture
def compare(benchmark, gpu, report, small):
    """Time `ours` and its peers in alternating rounds, each of `repeats` calls and one wait.

    A peer is its name, its operation and its way to wait. The target is for the first, and holds on `vulkan`.
    """

    def measure(name, ours, *peers, repeats, work=0.0, unit="µs", target=None, group=None):
        rounds, warm_ups, repeats = (1, 0, 1) if small else (ROUNDS, 2, repeats)
        times = {peer_name: [] for peer_name, theirs, _ in peers if theirs is not None}

        def peers_round():
            for peer_name, theirs, wait in peers:
                if isinstance(theirs, float):  # a stated time
                    times[peer_name].append(theirs * repeats)
                elif theirs is not None:
                    times[peer_name].append(timing.seconds(lambda: _round(theirs, wait, repeats)))  # noqa: B023

        benchmark.group = name
        ours_round = functools.partial(_round, ours, gpu.sync, repeats)
        benchmark.pedantic(ours_round, setup=peers_round, rounds=rounds, warmup_rounds=warm_ups)
        if benchmark.disabled:
            return
        costs = {peer_name: statistics.median(each[-rounds:]) / repeats for peer_name, each in times.items()}
        targets = [Target((peers[0][0],), target if gpu.kind == "vulkan" else None)]
        report(Row(name, {OURS: benchmark.stats["median"] / repeats, **costs}, targets, unit, work, group))

    return measure


def pytest_terminal_summary(terminalreporter):
    if _rows:
        terminalreporter.section(f"beside the peers, on {' and '.join(dict.fromkeys(row.device for row in _rows))}")
        for line in results.table(_rows):
            terminalreporter.write_line(line)
