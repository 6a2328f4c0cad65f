import collections
import gc
import random
import signal
import sys
import zlib

import hypothesis
import numpy as np
import pytest

import cubepy as cb
from cubepy.backends import spirv
from cubepy.tensors.jit.tracing import Trace
from tests import rigs

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

CHOICES = (*dict.fromkeys((*rigs.DEVICES, *rigs.LIBRARY_DEVICES)), "none")
LIBRARY_TESTS = ("tests/kernels/", "tests/tensors/", "tests/nn/")


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        metavar="A,B",
        help=f"run only the cases on these: {', '.join(CHOICES)}. `none` is the tests that name no device.",
    )
    parser.addoption("--full", action="store_true", help="run each test on every target")
    parser.addoption(
        "--targets", type=int, metavar="N", help="run each test of kernels, tensors and nn on cpu and N more targets"
    )
    parser.addoption("--one-in", type=int, metavar="N", help="run one case in N, picked by its name, and no slow ones")
    parser.addoption("--all-onnx", action="store_true", help="run all of the ONNX tests on GPUs too, not a sample")
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that are slow on software drivers")


def _devices_of(item):
    """Those that a case names as a parameter or takes as a fixture."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = {value for value in (*parameters, *item.fixturenames) if isinstance(value, str)}
    return named.intersection(CHOICES[:-1]) or {"none"}


def _is_quick(config):
    """Whether the whole suite was asked for, and not in full."""
    return not any(config.getoption(name, None) for name in ("full", "devices", "keyword", "file_or_dir"))


def _target_count(config):
    return config.getoption("targets", None) or (1 if _is_quick(config) else None)


def _beyond(count, items):
    """The cases to leave out, so that each test has `count` targets beside `cpu`.

    Compiling for software drivers takes most of the time. A test's cases share kernels, and so take the same targets.
    """
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    for name, cases in tests.items():
        targets = set().union(*map(_devices_of, cases)) - {"cpu", "none"}
        order = sorted(targets)
        chance = random.Random(name)
        chance.shuffle(order)
        if count > 1 or chance.random() < 0.5:
            order.sort(key=lambda target: (target != "vulkan", count > 2 and target != "wgpu"))
        yield from (case for case in cases if _devices_of(case) <= set(order[count:]))


def pytest_report_header(config):
    count = _target_count(config)
    which = "each test" if _is_quick(config) else "each test of kernels, tensors and nn"
    return f"{which} runs on cpu and {count} more of its targets; --full alone runs it on all" if count else []


def pytest_collection_modifyitems(config, items):
    chosen = set((config.getoption("devices", None) or ",".join(CHOICES)).split(","))
    if unknown := sorted(chosen.difference(CHOICES)):
        raise pytest.UsageError(f"--devices: there is no {unknown[0]!r}. Choose from {', '.join(CHOICES)}.")

    sampled = items if _is_quick(config) else [item for item in items if item.nodeid.startswith(LIBRARY_TESTS)]
    left_out = set(_beyond(count, sampled)) if (count := _target_count(config)) else set()
    left_out.update(item for item in items if _is_quick(config) and item.get_closest_marker("slow"))
    if one_in := config.getoption("one_in", None):
        left_out.update(
            item for item in items if item.get_closest_marker("slow") or zlib.crc32(item.nodeid.encode()) % one_in
        )

    def is_wanted(item):
        is_too_slow = item.get_closest_marker("exhaustive") and not config.getoption("exhaustive", False)
        return _devices_of(item) & chosen and not is_too_slow and item not in left_out

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _freeze_heap():
    """Or each full collection would spend half a second on the tests, the imported libraries and the kernels so far."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    _freeze_heap()


@pytest.fixture(autouse=True)
def no_default_tuning(monkeypatch):
    """Or a test's kernels would depend on timings, and on the tests before it."""
    monkeypatch.setattr("cubepy.runtime.tuning.library.DEFAULT_SECONDS", 0)


@pytest.fixture(scope="module", autouse=True)
def nothing_piles_up(request):
    """A device keeps idle memory up to its peak, and a kernel its pipelines, and both last as long as the run."""
    yield
    for value in vars(request.module).values():
        if type(value) is cb.Kernel and value.__module__ == request.module.__name__:
            value._definition.programs.clear()
    _freeze_heap()
    rigs.release_idle_memory()


@pytest.fixture(scope="session", autouse=True)
def outside_checkers(request, tmp_path_factory):
    """A shader cache that starts empty, `spirv-val` on every module, and the validation layer's settings."""
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent  # the run's, so that the workers share what they compile
    emit = spirv.emit

    def emit_and_validate(module, target):
        code = emit(module, target)
        problems = rigs.spirv_problems(code)
        assert not problems, f"spirv-val refuses kernel {module.name}:\n{problems}"
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spirv, "emit", emit_and_validate)
        patch.setenv("CUBEPY_CACHE_DIR", str(folder / "cubepy-cache"))
        patch.delenv("CUBEPY_DEVICE", raising=False)
        patch.setenv("VK_KHRONOS_VALIDATION_DEBUG_ACTION", "VK_DBG_LAYER_ACTION_LOG_MSG")
        patch.setenv("VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT", "false")
        patch.setenv("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true")
        patch.setenv("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "true")
        yield


@pytest.fixture(autouse=True)
def validation_layer_is_silent(request, capfd):
    """The layer, where VK_INSTANCE_LAYERS turns it on, writes to the standard output."""
    yield
    out, err = capfd.readouterr()
    complaints = rigs.validation_errors(out, through_wgpu="wgpu" in request.node.name)
    print(out, end="")
    print(err, end="", file=sys.stderr)
    assert not complaints, complaints[0]


def _use(name):
    with rigs.open_device(name) as opened:
        yield opened
        opened.sync()  # a fault that the test left unread fails it, and not the next one


@pytest.fixture(params=rigs.DEVICES)
def device(request):
    """Each device in turn, made current."""
    yield from _use(request.param)


@pytest.fixture(params=rigs.GPU_DEVICES)
def gpu(request):
    yield from _use(request.param)


@pytest.fixture(params=rigs.LIBRARY_DEVICES)
def library_device(request):
    yield from _use(request.param)


@pytest.fixture
def cpu():
    yield from _use("cpu")


@pytest.fixture
def vulkan():
    yield from _use("vulkan")


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a shell's background job starts without."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def traces(monkeypatch):
    """For each function that is planned, the shape of its first tensor. A module that counted would not be planned."""
    made, real = [], Trace.__init__

    def noted(self, function, call, arguments, *rest):
        made.append(arguments[0].shape if arguments else None)
        real(self, function, call, arguments, *rest)

    monkeypatch.setattr(Trace, "__init__", noted)
    return made


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def torch():
    try:
        import torch
    except ImportError:
        rigs.lacking("agreement with PyTorch", "run `python3 scripts/run.py install peers`")
    torch.set_num_threads(1)
    _freeze_heap()
    return torch


def pytest_terminal_summary(terminalreporter):
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    lines = [f"{reason} ({count} skipped)" for reason, count in sorted(reasons.items())]
    if lines:
        terminalreporter.section("what this machine could not test")
        terminalreporter.write_line("\n".join(lines))
