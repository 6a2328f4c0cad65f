"""A replay reorders its steps, and still gives what they give in order."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, i32

SIZES = (8, 8, 8, 8, 2000, 2000)  # some small, and some not


@cb.kernel
def mix(source: Array[i32], out: Array[i32]):
    i = cb.index()
    out[i] = 3 * out[i] + source[i % len(source)] + 1


@pytest.mark.parametrize("seed", range(4))
def test_random_reads_and_writes(gpu, seed):
    rng = np.random.default_rng(seed)
    pairs = [rng.permutation(len(SIZES))[:2] for _ in range(40)]

    @cb.jit
    def shuffle(start):
        arrays = [cb.arange(size) + start for size in SIZES]
        for turn, (source, out) in enumerate(pairs):
            mix.forall(SIZES[out])(arrays[source], arrays[out])
            if turn % 5 == 0:  # a new temporary, whose memory may be shared
                arrays[source] = arrays[source] + 1
        return arrays

    for start in range(3):
        expected = [np.arange(size, dtype=np.int32) + start for size in SIZES]
        for turn, (source, out) in enumerate(pairs):
            expected[out] = 3 * expected[out] + np.resize(expected[source], SIZES[out]) + 1
            expected[source] += turn % 5 == 0
        for found, wanted in zip(shuffle(np.array(start)), expected, strict=True):
            np.testing.assert_array_equal(found.numpy(), wanted)


def test_independent_chains_share_their_barriers(vulkan):
    def chains(x, count):
        ends = [x + k for k in range(count)]
        for end in ends:
            for _ in range(5):
                mix.forall(8)(x, end)
        return ends

    barriers, driver, x = [], vulkan._queue.driver, cb.arange(8)
    for count in (1, 10):
        vulkan.sync()
        before = driver.barriers
        cb.jit(chains)(x, count)
        barriers.append(driver.barriers - before)
    assert 5 <= barriers[1] <= barriers[0] + 1


def test_work_in_chunks_holds_one_chunk_at_a_time(gpu, rng):
    x, w = rng.standard_normal((16, 64, 8)), rng.standard_normal((8, 1024))
    peaks = cb.jit(lambda x, w: cb.stack([(chunk @ w).max(-1) for chunk in x]))
    np.testing.assert_allclose(peaks(x, w).numpy(), (x @ w).max(-1), atol=1e-5)
    assert peaks.plan.memory < 2 * 64 * 1024 * 4
