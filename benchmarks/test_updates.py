"""Updates in place: a row of a large matrix beside PyTorch, and a decoding step at two capacities."""

import itertools
import statistics

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.results import OURS, Row, Target
from benchmarks.timing import seconds
from examples.write_text import greedy


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_assigning_a_row(gpu, torch, compare, small):
    side = 64 if small else 4096
    data = np.random.default_rng(0).standard_normal(side, np.float32)

    def assigning(matrix, row):
        places = itertools.cycle(range(0, side, 2))
        return lambda: matrix.__setitem__(next(places), row)

    matrix, theirs = cb.zeros((side, side)), None
    if torch is not None:
        theirs = assigning(torch.zeros(side, side, device="cuda"), torch.tensor(data, device="cuda"))
    peer = "PyTorch eager", theirs, torch and torch.cuda.synchronize
    compare(f"Assigning a row of {side} x {side}", assigning(matrix, cb.tensor(data)), peer, repeats=500, target=1 / 3)
    np.testing.assert_array_equal(matrix[:2].numpy(), [data, 0 * data])


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_a_decoding_step_at_two_capacities(gpu, benchmark, report, small):
    """distilgpt2 writes the same tokens with each, in alternating rounds, and each token is read back."""
    model, (held, count, rounds) = models.build("distilgpt2"), (4, 2, 1) if small else (512, 128, 15)
    prompt = cb.tensor(np.random.default_rng(0).integers(0, 50257, (1, held)))
    times, texts = {640: [], 8192: []}, {}
    caches = {capacity: model.stack.make_cache(1, capacity) for capacity in times}
    steps = {capacity: greedy(model, cache) for capacity, cache in caches.items()}

    def write(capacity):
        for layer in caches[capacity]:
            layer.reset()
        tokens = [steps[capacity](prompt)]
        text = texts[capacity] = [tokens[0].item()]

        def decode():
            for _ in range(count):
                tokens[0] = steps[capacity](tokens[0])
                text.append(tokens[0].item())

        times[capacity].append(seconds(decode) / count)

    benchmark.pedantic(lambda: [write(capacity) for capacity in times], rounds=rounds, warmup_rounds=0 if small else 3)
    assert texts[640] == texts[8192]
    short, long = (statistics.median(each[-rounds:]) for each in times.values())
    costs, target = {OURS: long, "capacity 640": short}, Target(("capacity 640",), 1 / 1.05)
    report(Row(f"distilgpt2, a token after {held}, capacity 8,192", costs, [target]))
