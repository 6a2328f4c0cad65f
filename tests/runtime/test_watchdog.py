"""No submission is estimated to take so long that a watchdog could reset the GPU."""

import dataclasses

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.backends.driver import INTEGRATED, Adapter, Driver
from cubepy.backends.hardware import identify
from cubepy.deploy import bundle as bundles
from cubepy.deploy.destination import planning_device
from cubepy.runtime import queue as queues
from cubepy.runtime.device import Device
from cubepy.runtime.profiling.metadata import LaunchMetadata, described, metadata_in
from cubepy.runtime.watchdog import Pace
from tests.deploy import models

SMALL = identify(Adapter("Intel UHD Graphics", INTEGRATED), "")
LARGE = identify(Adapter("NVIDIA H100", INTEGRATED), "")


class Idle(Driver):
    """Runs nothing, and adds up the work of each submission, which `opened` makes each command's scalars."""

    identity = "idle"

    def __init__(self, like, hardware):
        self.target = dataclasses.replace(like.target, features=())
        self.limits = dataclasses.replace(like.limits, hardware=hardware, max_array_bytes=2 << 30, fragments=())
        self.open, self.submitted = [], []

    def allocate(self, size):
        return object()

    def free(self, allocation):
        pass

    def write(self, allocation, data, offset=0):
        pass

    def read(self, requests):
        self.submit()
        for _, array in requests:
            array[:] = 0

    def copy(self, source, destination, size):
        self.open.append(LaunchMetadata(bytes=2 * size))

    def compile(self, shader, saved):
        return shader.name, b""

    def record(self, pipeline, allocations, scalars, cubes):
        self.open.append(scalars)

    def submit(self):
        if self.open:
            self.submitted.append((sum(x.flops for x in self.open), sum(x.bytes for x in self.open)))
        self.open = []

    wait = submit

    def seconds(self):
        """Of each submission since the last call, at 50 GFLOP/s for each core."""
        hardware, found, self.submitted = self.limits.hardware, self.submitted, []
        return [flops / (50e9 * hardware.cores) + size / (1e9 * hardware.bandwidth) for flops, size in found]


@pytest.fixture
def opened(vulkan, monkeypatch):
    real = queues.Queue._prepare

    def prepare(queue, program, allocations, scalars, held):
        return *real(queue, program, allocations, scalars, held)[:2], metadata_in(scalars)

    monkeypatch.setattr(queues.Queue, "_prepare", prepare)
    return lambda hardware: Device._open("vulkan", "idle", Idle(vulkan._queue, hardware))


def test_a_product_of_16384_is_cut_on_a_small_gpu(opened):
    with opened(SMALL) as device:
        a = (cb.arange(16_384) * 0.5)[:, None] + cb.arange(16_384)
        for multiply in (cb.matmul, *[cb.jit(lambda a, b: a @ b)] * 3):
            product = multiply(a, a)
            device.sync()
            flops = sum(flops for flops, _ in device._queue.driver.submitted)
            seconds = device._queue.driver.seconds()
            assert flops == pytest.approx(2 * 16_384**3) and product.shape == a.shape
            assert max(seconds) <= 0.2 and len(seconds) < 300


@pytest.mark.slow
def test_a_training_step_of_gpt2_is_cut_on_a_small_gpu(opened):
    with opened(SMALL) as device:
        words = nn.Embedding(50_257, 768)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True)
        stack = nn.TransformerEncoder(layer, 12, norm=nn.LayerNorm(768))
        model = nn.Sequential(words, stack)
        optimizer, tokens = nn.optim.AdamW(model.parameters()), cb.tensor(np.zeros((4, 1024), np.int32))

        def step(tokens):
            logits = stack(words(tokens), is_causal=True) @ words.weight.T
            loss = nn.functional.cross_entropy(logits.reshape(4096, -1), tokens.reshape(-1))
            optimizer.step(loss.backward())
            return loss

        for run in (step, *[cb.jit(step)] * 3):
            run(tokens).item()
            device.sync()
            seconds = device._queue.driver.seconds()
            assert max(seconds) <= 0.2 and sum(seconds) > 6 * 124e6 * 4096 / 200e9


def test_a_small_replay_stays_one_submission_on_a_large_gpu(opened):
    with opened(LARGE) as device:
        x, chain = cb.tensor(np.zeros((2048, 2048), np.float32)), cb.jit(lambda x: x @ x @ x @ x @ x @ x @ x @ x)
        for _ in range(3):
            device._queue.driver.seconds()
            chain(x).numpy()
        assert len(device._queue.driver.seconds()) == 1


def slowed(monkeypatch, queue, flops):
    """As if it had two cores, and `flops` were all that fits a submission."""
    pace = Pace(dataclasses.replace(SMALL, cores=2))
    pace.flop = 0.2 / flops
    monkeypatch.setattr(queue, "pace", pace)


@cb.kernel
def number_cubes(out: cb.Array[cb.i32]) -> None:
    row = (cb.CUBE_POS, cb.CUBE_POS_X, cb.CUBE_POS_Y, cb.CUBE_COUNT, cb.CUBE_COUNT_Y)
    for k, value in enumerate(row):
        out[cb.ABSOLUTE_POS, k] += value


def test_the_parts_of_a_launch_see_the_positions_of_the_whole(device, monkeypatch):
    slowed(monkeypatch, device._queue, 410)
    with cb.profile() as profile:
        described(number_cubes[(5, 3), 2], flops=1500)(out := cb.tensor(np.zeros((30, 5), np.int32)))
    assert out.tolist() == [[k // 2, k // 2 % 5, k // 10, 15, 3] for k in range(30)]
    assert [each.flops for each in profile.dispatches if each.kernel == "number_cubes"] == [400, 400, 400, 300]


@cb.kernel
def number_tiles(out: cb.Array[cb.i32]) -> None:
    i, j = cb.index()
    out[i, j, :4] = 10 * i + j


def test_the_parts_of_a_launch_of_tiles_see_the_grid_of_the_whole(device, monkeypatch):
    slowed(monkeypatch, device._queue, 410)
    with cb.profile() as profile:
        described(number_tiles.tiles(5, 3), flops=1500)(out := cb.tensor(np.zeros((5, 3, 4), np.int32)))
    assert out.tolist() == [[[10 * i + j] * 4 for j in range(3)] for i in range(5)]
    assert [each.flops for each in profile.dispatches if each.kernel == "number_tiles"] == [400, 400, 400, 300]


def test_cut_products_are_right_when_run_replayed_and_exported(gpu, monkeypatch, tmp_path):
    a, b = np.random.default_rng(0).standard_normal((2, 331, 331), np.float32)  # a size with no plan yet
    wanted = np.maximum(a.astype(np.float64) @ b, 0) + a
    slowed(monkeypatch, gpu._queue, 331**3 // 2)
    slowed(monkeypatch, planning_device("mobile")._queue, 331**3 // 2)

    def function(a, b):
        return cb.maximum(a @ b, 0) + a

    for run in (function, *[replayed := cb.jit(function)] * 3):
        np.testing.assert_allclose(run(cb.tensor(a), cb.tensor(b)).numpy(), wanted, atol=1e-3)
    with cb.profile() as profile:
        replayed(cb.tensor(a), cb.tensor(b)).numpy()
    assert sum("matmul" in each.kernel for each in profile.dispatches) >= 4
    cb.deploy.export(function, (a, b), path := tmp_path / "cut.cube", profile="mobile")
    bundle = cb.deploy.load(path)
    np.testing.assert_allclose(bundle(a, b), wanted, atol=1e-3)
    (recording,) = bundle._playback._recordings.values()
    assert len(recording.parts) >= 4


def test_a_bundle_that_states_no_work_is_estimated_by_its_grids(cpu):
    (variant, *_), bundle = bundles.read(models.FORMAT_1).entries[0].variants, cb.deploy.load(models.FORMAT_1)
    assert {variant.expressions[step.work].left for step in variant.steps} == {0}
    bundle(**models.small_inputs(2))
    (recording,) = bundle._playback._recordings.values()
    assert [work.flops > 0 for *_, work in recording.described] == [True] * len(variant.steps)
