"""Ordinary mistakes at which drivers abort or hang. Run it with a kind of device: each mishap gets its own process."""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cubepy as cb
from cubepy import Array, Const, f32, u32

SECONDS = 120


def use(kind):
    if kind == "metal" and sys.platform != "darwin":
        return cb.set_device(importlib.import_module("tests.metal_rig").open_device())
    return cb.set_device(cb.device(graphics_api="opengl") if kind == "wgpu-opengl" else kind)


@cb.kernel
def add(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    if cb.index() < len(out):
        out[cb.index()] = a[cb.index()] + b[cb.index()]


@cb.kernel
def churn(x: Array[u32], rounds: int) -> None:
    value = x[cb.index()]
    for _ in range(rounds):
        value = value * value + 12345
    x[cb.index()] = value


def doubled(x):
    add.forall(max(x.size, 1))(x, x, out := cb.tensor(np.zeros(x.shape)))
    return out


def error_of(action):
    try:
        action()
    except cb.CubeError as error:
        return str(error)
    return ""


def zero_size_buffers(kind):
    use(kind)
    empty, fast = cb.tensor(np.zeros(0)), cb.jit(doubled)
    assert [doubled(empty).tolist(), *(fast(empty).tolist() for _ in range(3))] == [[]] * 4


def tensors_dropped_under_queued_work(kind):
    use(kind)
    results = []
    for k in range(1, 6):  # each larger than the last, so that the pool gives the earlier ones back
        x = cb.tensor(np.full(k << 19, k, np.float32))
        add.forall(1)(x, x, out := cb.tensor([0.0]))
        results.append(out)
        del x
    assert [out.item() for out in results] == [2, 4, 6, 8, 10]


def one_tensor_as_several_arguments(kind):
    use(kind)
    x = cb.tensor([1.0, 2.0])
    add.forall(2)(x, x, x)
    assert doubled(x).tolist() == [4, 8]


def a_fork_after_first_use(kind):
    use(kind)
    y = doubled(cb.tensor([1.0]))
    if os.fork() == 0:
        signal.alarm(SECONDS)
        for action in (y.numpy, lambda: churn.forall(1)(np.ones(1, np.uint32), 1), cb.device().sync):
            assert ("spawn" in error_of(action)) == (kind != "cpu")
        del y
        gc.collect()
        sys.exit()
    assert (os.wait()[1], doubled(y).item()) == (0, 4)


def _in_child(kind):
    use(kind)
    return doubled(cb.tensor([21.0])).item()


def multiprocessing_with_spawn(kind):
    assert _in_child(kind) == 42
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(_in_child, (kind,)).get(SECONDS) == 42


def sixteen_threads_on_a_cold_cache(kind):
    @cb.kernel
    def scale(x: Array[f32], factor: Const[int]) -> None:
        x[cb.index()] *= factor

    def work(k):
        together.wait()
        if kind != "metal":  # whose stand-in would give each thread a device of its own
            use(kind)
        scale.forall(1)(x := cb.tensor([float(k)]), 2 + k % 2)
        return x.item()

    together = threading.Barrier(16)
    if kind == "metal":
        use(kind)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["CUBEPY_CACHE_DIR"],
        ThreadPoolExecutor(16) as threads,
    ):
        assert list(threads.map(work, range(16))) == [k * (2 + k % 2) for k in range(16)]


def _interrupt_a_wait(x, rounds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        while True:
            churn.forall(x.size)(x, rounds)
            x.numpy()
    except KeyboardInterrupt:
        timer.join()


def ctrl_c_during_a_wait(kind):
    use(kind)
    x = cb.tensor(np.ones(1024, np.uint32))
    churn.forall(x.size)(x, 0)
    kept = doubled(cb.tensor([1.0]))
    _interrupt_a_wait(x, 30_000)
    assert doubled(kept).item() == 4


def exit_with_work_queued(kind):
    use(kind)
    x = cb.tensor(np.ones(64, np.uint32))
    for _ in range(70):  # some are submitted, and some are not
        churn.forall(x.size)(x, 10)


def exit_while_a_daemon_thread_works(kind):
    def work():
        while doubled(x).item() == 2:
            started.set()

    use(kind)
    x, started = cb.tensor([1.0]), threading.Event()
    threading.Thread(target=work, daemon=True).start()
    assert started.wait(SECONDS)


def _with_driver_files(kind, *manifests):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{k}.json") for k in range(len(manifests) + 1)]  # the last does not exist
        for path, text in zip(paths, manifests, strict=False):
            path.write_text(text)
        for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"):
            os.environ[variable] = os.pathsep.join(map(str, paths))
        is_missing = kind not in ("cpu", "metal") and sys.platform == "linux"
        assert ("Install your GPU's driver" in error_of(lambda: use(kind))) == is_missing
        assert doubled(cb.tensor([1.0])).item() == 2


def no_driver(kind):
    _with_driver_files(kind)


def broken_driver_files(kind):
    libraries = ("missing.so", __file__, "libm.so.6")  # none, no library, and no driver
    manifests = [{"file_format_version": "1.0.0", "ICD": {"library_path": p, "api_version": "1.3"}} for p in libraries]
    _with_driver_files(kind, "", "{", "[]", *map(json.dumps, manifests))


MISHAPS = [
    zero_size_buffers,
    tensors_dropped_under_queued_work,
    one_tensor_as_several_arguments,
    a_fork_after_first_use,
    multiprocessing_with_spawn,
    sixteen_threads_on_a_cold_cache,
    ctrl_c_during_a_wait,
    exit_with_work_queued,
    exit_while_a_daemon_thread_works,
    no_driver,
    broken_driver_files,
]

if __name__ == "__main__":
    kind = sys.argv[1]
    if kind.startswith("wgpu"):
        importlib.import_module("wgpu.backends.wgpu_native")  # slow, and it loads no driver yet
    for mishap in MISHAPS:
        if os.fork() == 0:
            signal.alarm(SECONDS)
            sys.exit(mishap(kind))
        print(mishap.__name__, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
