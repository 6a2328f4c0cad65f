"""Whole networks, from NumPy arrays to a NumPy array, beside ncnn, ONNX Runtime and PyTorch."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.peers import workers
from benchmarks.peers.workers import NCNN, ORT
from benchmarks.results import OURS, Row, Target
from benchmarks.timing import median_seconds

pytestmark = pytest.mark.headline

EAGER, GRAPH = "PyTorch eager", "PyTorch graph"
DTYPES = {"f16": np.float16, "f32": np.float32}
# Of the largest output. Peers get more room, since they may sum in f16 or use Winograd's convolution.
TOLERANCES, PEER_TOLERANCES = {"f16": 1e-2, "f32": 1e-4}, {"f16": 5e-2, "f32": 2e-3}
TARGETS = {
    ("vulkan", 1, "f16"): [Target((NCNN, ORT), 3), Target((GRAPH,), 0.7)],
    ("vulkan", 1, "f32"): [Target((NCNN, ORT), 2)],
    ("vulkan", 32, "f16"): [Target((NCNN, ORT), 2), Target((EAGER,), 1)],
    **{("wgpu", batch, dtype): [Target((ORT,), 1)] for batch in (1, 32) for dtype in DTYPES},
}


def require_close(who, found, expected, tolerance):
    error = np.abs(found - expected).max() / np.abs(expected).max()
    assert found.shape == expected.shape and error < tolerance, f"{who} is off by {error:.2g} of the largest output"


def replayed(network, arrays):
    fast = cb.jit(network)

    def run():
        with cb.no_grad():
            return fast(*arrays).numpy()

    return run


@functools.cache
def inputs(name, batch, dtype, small):
    sizes = {"side": 32, "tokens": 16} if small else {}
    return models.inputs(name, min(batch, 2) if small else batch, DTYPES[dtype], **sizes)


@functools.cache
def expected(name, batch, small, torch):
    """In f32 on the host: by PyTorch, or else by NumPy."""
    arrays = inputs(name, batch, "f32", small)
    if torch is None:
        with cb.device("cpu"), cb.no_grad():
            return models.build(name)(*map(cb.tensor, arrays)).numpy()
    from benchmarks.peers import pytorch, twins

    return pytorch.eager(twins.build(name), arrays)()


@pytest.fixture(scope="module")
def others(peers):
    """The workers of the peers that are chosen and installed."""
    chosen = [peer for option, peer in (("ncnn", NCNN), ("ort", ORT)) if option in peers and workers.is_installed(peer)]
    started = {peer: workers.Worker(peer) for peer in chosen}
    yield started
    for worker in started.values():
        worker.close()


def in_pytorch(torch, name, arrays, dtype):
    """By mode, what measures it."""
    from benchmarks.peers import pytorch, twins

    twin = twins.build(name, torch.float16 if dtype == "f16" else torch.float32, "cuda")

    def measure(make):
        run = make(twin, arrays)
        return [(median_seconds(run), run())]

    return {EAGER: lambda: measure(pytorch.eager), GRAPH: lambda: measure(pytorch.graphed)}


_peer_seconds = {}  # by case and peer, since they are the same beside either kind of device


@pytest.mark.parametrize(
    ("gpu", "batch", "dtype"), TARGETS, indirect=["gpu"], ids=lambda v: f"b{v}" if v in (1, 32) else v
)
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_network(name, gpu, batch, dtype, others, torch, any_torch, timed, report, small):
    arrays, known = inputs(name, batch, dtype, small), _peer_seconds.setdefault((name, batch, dtype), {})
    rivals = {peer for target in TARGETS[gpu.kind, batch, dtype] for peer in target.peers}
    loading = {peer: worker for peer, worker in others.items() if peer in rivals and peer not in known}
    for worker in loading.values():
        worker.load(name, models.weights(name), arrays[0], DTYPES[dtype])
    try:
        run, wanted = replayed(models.build(name, DTYPES[dtype]), arrays), expected(name, batch, small, any_torch)
        require_close(OURS, run(), wanted, TOLERANCES[dtype])
    finally:
        for worker in loading.values():
            worker.wait()
    ours = timed(run)
    require_close(f"{OURS}, replayed", run(), wanted, TOLERANCES[dtype])

    pending = {peer: worker.measure for peer, worker in loading.items()}
    if torch is not None and gpu.kind == "vulkan":
        pending |= in_pytorch(torch, name, arrays, dtype)
    failures = []
    for peer, measure in pending.items():
        try:
            modes = measure()
            for _, output in modes:
                require_close(peer, output, wanted, PEER_TOLERANCES[dtype])
            known[peer] = min(seconds for seconds, _ in modes)
        except Exception as error:  # the other figures still count
            failures.append(f"{peer}: {error!r}")
    costs = {peer: seconds for peer, seconds in known.items() if gpu.kind == "vulkan" or peer in rivals}
    title = f"{models.TITLES[name]}, batch {batch}, {dtype}"
    report(Row(title, {OURS: ours, **costs}, TARGETS[gpu.kind, batch, dtype]))
    assert not failures, "\n".join(failures)


def test_resnet18_on_cpu(any_torch, timed, report, small):
    arrays = inputs("resnet18", 1, "f32", small)
    with cb.device("cpu"):
        run = replayed(models.build("resnet18"), arrays)
        require_close(OURS, run(), expected("resnet18", 1, small, any_torch), TOLERANCES["f32"])
        costs = {OURS: timed(run)}
        if any_torch is not None:
            from benchmarks.peers import pytorch, twins

            costs["PyTorch CPU"] = median_seconds(pytorch.eager(twins.build("resnet18"), arrays))
        report(Row("ResNet-18, batch 1, f32", costs, [Target(("PyTorch CPU",), 1 / 4)]))


FIRST_RESULT = """
import sys
import numpy as np
import cubepy as cb
from examples.resnet import ResNet18

kind, weights, picture = sys.argv[1:]
cb.set_device(kind)
network = cb.jit(ResNet18().load(weights).eval())
with cb.no_grad():
    print(*network(np.load(picture)).numpy()[0], flush=True)
"""


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_resnet18_first_result(gpu, any_torch, benchmark, report, small, tmp_path, monkeypatch, pytestconfig):
    """From the start of a process. The driver's cache of shaders starts empty, like our own."""
    files = [tmp_path / "weights.safetensors", tmp_path / "picture.npy"]
    models.build("resnet18").save(files[0])
    np.save(files[1], inputs("resnet18", 1, "f32", small)[0])
    for variable in ("CUBEPY_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # an installed package has its bytecode
    subprocess.run([sys.executable, "-c", "import examples.resnet"], cwd=pytestconfig.rootpath, check=True)
    command, processes, lines = [sys.executable, "-c", FIRST_RESULT, gpu.kind, *files], [], []

    def first_result():
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath))
        lines.append(processes[-1].stdout.readline())

    def finish():
        while processes:
            processes.pop().communicate()

    benchmark.pedantic(first_result, setup=finish, rounds=4)
    finish()
    for line in lines:
        logits = np.array([line.split()], np.float32)
        require_close(OURS, logits, expected("resnet18", 1, small, any_torch), TOLERANCES["f32"])
    if not benchmark.disabled:
        cold, *warm = benchmark.stats["data"]
        for caches, seconds, limit in (("empty", cold, 10), ("warm", np.median(warm), 1.5)):
            costs = {OURS: float(seconds), "the limit": limit}
            report(Row(f"ResNet-18, first result, {caches} caches", costs, [Target(("the limit",), 1)], "s"))
