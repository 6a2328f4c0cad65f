"""A step of SGD with momentum on ResNet-18, and the memory that it takes, beside PyTorch."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.results import OURS, Row, Target
from benchmarks.timing import median_seconds
from cubepy import nn

pytestmark = pytest.mark.headline

EAGER = "PyTorch eager"
SETTINGS = {"lr": 0.001, "momentum": 0.9}
CHECKED_STEPS = 3


def our_step(pictures, labels):
    network = models.build("resnet18").train()
    optimizer = nn.optim.SGD(network.parameters(), **SETTINGS)

    @cb.jit
    def step(x, y):
        loss = nn.functional.cross_entropy(network(x), y)
        optimizer.step(loss.backward())
        return loss

    batch = cb.tensor(pictures), cb.tensor(labels)
    return lambda: step(*batch).item()


def their_step(torch, pictures, labels, device):
    from benchmarks.peers import twins

    network = twins.build("resnet18", device=device).train()
    optimizer = torch.optim.SGD(network.parameters(), **SETTINGS)
    x, y = torch.tensor(pictures, device=device), torch.tensor(labels, device=device)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_resnet18_step(gpu, torch, any_torch, timed, report, small):
    (pictures,) = models.inputs("resnet18", 4, side=64) if small else models.inputs("resnet18", 32)
    batch = pictures, np.random.default_rng(0).integers(0, 1000, len(pictures))
    seconds, memory = {}, {}
    if torch is not None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with cb.device("cpu"):
        theirs = their_step(any_torch, *batch, "cpu" if torch is None else "cuda") if any_torch else our_step(*batch)
        expected = [theirs() for _ in range(CHECKED_STEPS)]
    if torch is not None:
        seconds[EAGER], memory[EAGER] = median_seconds(theirs), torch.cuda.max_memory_allocated() - before

    # Other options make another device, whose pool holds nothing from earlier cases.
    with cb.device(gpu.kind, memory_limit=2**40) as fresh:
        step = our_step(*batch)
        losses = [step() for _ in range(CHECKED_STEPS)]
        assert expected[-1] < 0.99 * expected[0]  # or the losses would say nothing of the gradients
        np.testing.assert_allclose(losses, expected, rtol=2e-3)
        seconds[OURS] = timed(step)
        memory[OURS] = fresh.memory_usage().reserved
    name = f"ResNet-18 training step, batch {len(pictures)}, f32"
    report(Row(name, seconds, [Target((EAGER,), 0.6)]))
    report(Row(f"{name}, memory", memory, [Target((EAGER,), 1 / 1.5)], "MiB"))
